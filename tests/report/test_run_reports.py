"""The reports of a real run whose names and messages try to be markup."""

import os
import pty
import re
import shutil
import subprocess
import sys

import cmarkgfm
import pytest
from cmarkgfm.cmark import Options
from msgspec.structs import replace
from support.browsing import opened
from support.commands import COMMAND, environment
from support.fake_device import FakeDeviceProject, kernel_source, operator_entry
from support.paths import REPOSITORY
from support.projects import MANIFEST, SampleProject, sample_entry

from benchmarks import seeded_history
from benchmarks.seeded_history import checked, timed
from kernelgate.records.faults import FaultKind
from kernelgate.records.measurement import GpuKernel, Measurement, Summary
from kernelgate.records.result import Comparison, Finding, Peer
from kernelgate.records.run import Ceilings
from kernelgate.report import html, markdown
from kernelgate.report.causes import describe_differences

NASTY = "<img src=x onerror=alert(1)></script>`|[bold]@all"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    sweep = 'grid = { n = [64, 1024, 16384] }\nmodes = ["forward"]'
    entries = sample_entry(f'"{NASTY}"', "sound", more='peers = { torch = "doubling:double" }', perf=sweep)
    return SampleProject(tmp_path_factory.mktemp("reports"), entries + sample_entry("raises", "raises"))


@pytest.fixture(scope="module")
def finished(project):
    return project.kernelgate("perf", "--workers", "0")


def test_the_page_draws_its_sweep_offline_and_keeps_text_as_text(finished):
    with opened(finished.out / "report.html") as page:
        assert "fail" in page.inner_text("h1")
        assert "<script>alert(1)</script>" in page.inner_text("#problems")
        assert NASTY in page.inner_text("figcaption")
        page.wait_for_selector(".chart svg")
        assert page.locator(".chart [aria-label=dot] path").count() == 3  # an interpreted kernel has no peers here
        assert "µs" in page.text_content(".chart")
        page.get_by_label("peak memory").check()
        page.wait_for_selector(".chart text:has-text('KiB')")
        assert page.locator("img").count() == 0
        assert "timing" in page.text_content("#timeline")


def test_the_page_shows_the_failing_axis_the_spread_and_the_roofline(tmp_path):
    results = [
        replace(checked("norm", n, "failed" if dtype == "fp16" else "passed"), params={"n": n, "dtype": dtype})
        for n in (1, 2)
        for dtype in ("fp16", "fp32")
    ]
    slow = timed("matmul", 64, 120)
    shift = Comparison("device_us", Summary(99, 100, 101, 100), slow.measurement.time, "regressed", 0.03)
    counted = replace(slow.measurement, flops=6e9, bytes_moved=1e8)
    results.append(replace(timed("matmul", 32, 120), measurement=counted))
    results.append(replace(slow, verdict="regressed", comparisons=[shift], measurement=counted))
    run = replace(seeded_history.run(0, results), ceilings=Ceilings(3e12, {"16-bit": 7e14}))
    (tmp_path / "report.html").write_text(html.render(run))
    with opened(tmp_path / "report.html") as page:
        assert page.locator("#correctness .reason").all_text_contents() == ["It fails exactly where dtype = fp16"]
        assert "100 µs (99 µs – 101 µs)" in page.inner_text(".spread")
        assert "16-bit: 700 TFLOP/s" in page.text_content("#roofline")
        page.get_by_label("TFLOP/s").check()
        page.wait_for_selector(".chart text:has-text('TFLOP/s')")


def test_markdown_has_users_text_only_inside_code(finished):
    summary = (finished.out / "summary.md").read_text()
    assert "<script>" in summary
    assert "@all" in summary
    rendered = cmarkgfm.github_flavored_markdown_to_html(summary, options=Options.CMARK_OPT_UNSAFE)
    prose = re.sub(r"<code[ >].*?</code>", "", rendered, flags=re.DOTALL)
    assert not set(re.findall(r"<(\w+)", prose)) & {"a", "img", "script"}
    assert [word for word in ("@", "alert", "[bold]", "\x1b") if word in prose] == []


def test_a_terminal_gets_a_progress_bar_and_a_table_that_fits(project):
    ours, theirs = pty.openpty()
    variables = environment(COLUMNS="80", TERM="xterm", NO_COLOR="1")
    command = [*COMMAND, "perf", "--device", "cpu", "-k", "not raises"]
    with subprocess.Popen(command, cwd=project.root, env=variables, stdout=theirs) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # how a terminal says that it has ended
            while True:
                shown += os.read(ours, 65536)
    assert process.returncode == 0
    assert not re.search(rb"\x1b\[[\d;]*3\dm", shown)
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", shown.decode())
    assert re.search(r"timing .*\d/3", text)
    table = text[text.index("verdict") :].split("\r\n\r\n")[0]
    assert max(map(len, table.split("\r\n"))) <= 80


def test_every_report_says_what_a_run_left_out_and_let_pass(tmp_path):
    allowances = """
    loosen = { factor = 4, reason = "Fast math" }
    xfail = { check = "accuracy", reason = "An old fault" }
    waive = { check = "layout", reason = "Dense only" }
    """
    manifest = operator_entry(more=allowances, correctness="grid.n = [1, 2]") + operator_entry(
        "other", kernel="mine.plain:double", perf=None
    )
    project = FakeDeviceProject(tmp_path / "project", {MANIFEST: manifest, "mine/double.py": kernel_source("x * 3")})
    project.commit()
    partial, whole = project.gate("-k", "forward", "-v"), project.kernelgate("correctness", "-v")
    expected = [
        (
            partial,
            ["a partial run, with -k forward", "4 cases left out by the filter", "other: 1 case left out"],
        ),
        (partial, ["device time +3%"]),
        (whole, ["loosened 4×: Fast math (2 cases)", "expected to fail: An old fault", "layout is waived: Dense only"]),
        (whole, ["accuracy, side-effects, repeatability"]),
    ]
    for finished, phrases in expected:
        with opened(finished.out / "report.html") as page:
            texts = page.text_content("body")
        for text in (texts, finished.stdout, (finished.out / "summary.md").read_text()):
            assert [phrase for phrase in phrases if phrase not in text] == [], text
    assert "partial" not in whole.stdout
    assert (whole.run["branch"], whole.run["committed"][-1]) == ("main", "Z")


def launched(microseconds, warps=4, wall_us=50):
    kernel = GpuKernel("_rows", 1, device_us=microseconds, grid=[8], constants={"num_warps": str(warps)})
    metrics = {"device_us": microseconds, "wall_us": wall_us, "launches": 1}
    return Measurement({name: Summary.exactly(it) for name, it in metrics.items()}, [], {}, kernels=[kernel])


def troubled_run():
    def failing(op, n, dtype, kind):
        findings = [Finding("accuracy", "failed", f"{kind}: at {n}", kind=FaultKind(kind))] if kind else []
        details = {
            "message": kind and f"{kind}: at {n}",
            "findings": findings,
            "repeat": f"kernelgate correctness --case {n}",
        }
        result = checked(op, n, "failed" if kind else "passed")
        return replace(result, id=f"{op}/dtype:{dtype}/n:{n}", params={"n": n, "dtype": dtype}, **details)

    def slowed(size):
        before, after = launched(size, 4 if size < 900 else 8), launched(2 * size, 1)
        shifts = [Comparison("device_us", before.time, after.time, "regressed", 0.03)]
        peers = {name: Peer(launched(3 * size)) for name in ("liger", "torch")[size <= 200 :]}
        result = timed("softmax_with_a_name_that_is_long_enough_to_be_cut_short_in_a_tooltip", size, 1)
        measured = replace(after, flops=size * 1e7, bytes_moved=1e7)
        details = {
            "differences": describe_differences(before, after, ({}, {}), shifts),
            "peers": peers,
            "measurement": measured,
        }
        params = result.params | {"first": size <= 200}
        return replace(result, verdict="regressed", comparisons=shifts, params=params, message="slower", **details)

    results = [failing("norm", n, it, "wrong values" * (it == "fp16")) for n in range(80) for it in ("fp16", "fp32")]
    results += [failing("scan", n, "fp32", "wrong gradient" * (n >= 5)) for n in range(30)]
    results += [slowed(size) for size in range(100, 1400, 100)]
    return replace(seeded_history.run(0, results), ceilings=Ceilings(3e12, {"16-bit": 7e14}))


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    (path := tmp_path_factory.mktemp("troubled") / "report.html").write_text(html.render(troubled_run()))
    return path


def test_one_cause_is_one_entry_with_a_filter_a_link_and_a_copy_button(troubled):
    titles = ["wrong values 80 cases in norm", "wrong gradient 25 cases in scan", "slower: another num_warps 13 cases"]
    extents = [
        "80 cases, exactly where dtype = fp16",
        "25 cases, exactly where n ≥ 5",
        "13 cases, which is all that ran",
    ]
    assert all(extent in markdown.render(troubled_run()) for extent in extents)
    with opened(troubled) as page:
        for selector, expected in ((".entry > summary", titles), (".extent", extents)):
            texts = page.locator(f"#problems {selector}").all_text_contents()
            assert [phrase in text for phrase, text in zip(expected, texts, strict=True)] == [True] * 3, texts
        page.get_by_label("Filter").fill("gradient n:17")
        assert page.locator("#problems .case:visible code").all_inner_texts() == ["scan(n=17, dtype=fp32)"]
        page.locator("#problems .case:visible a").click()
        page.reload()
        page.wait_for_selector(".case:target")
        page.evaluate("navigator.clipboard.writeText = async (text) => { window.copied = text }; 0")
        page.locator(".case:target .copy").press("Enter")
        page.wait_for_selector(".copy:has-text('Copied')")
        assert page.evaluate("window.copied") == "kernelgate correctness --case 17"


def test_charts_name_their_metric_keep_each_peers_colour_and_give_their_values_to_a_keyboard(troubled):
    with opened(troubled) as page:
        page.set_viewport_size({"width": 375, "height": 500})
        page.locator("#sweeps .chart").last.scroll_into_view_if_needed()
        page.locator("#sweeps .values").nth(1).wait_for(state="attached")
        assert 0 <= page.locator("#metric").bounding_box()["y"] < 500
        scales = (
            "[...document.querySelectorAll('.chart > figure')].map((it) => it.scale('color').apply('torch (peer)'))"
        )
        assert len(set(page.evaluate(scales))) == 1
        page.get_by_label("wall time").check()
        assert all("wall time" in it for it in page.locator("#sweeps figcaption").all_text_contents())
        page.wait_for_selector(".chart text:has-text('50 µs')")
        page.locator("#sweeps summary").last.press("Enter")
        page.wait_for_selector("#sweeps td:has-text('50 µs')")

        page.locator("#roofline [aria-label=dot] path").first.hover(force=True)
        tip = page.wait_for_selector("#roofline [aria-label=tip] text").text_content().replace("\u200b", "")
        assert "cut_short_in_a_tooltip/n:" in tip and "/forward" in tip

        page.click("#figures summary")
        cells = [it.bounding_box() for it in page.locator("#figures tbody tr").first.locator("td:visible").all()]
        assert all(it["x"] + it["width"] <= 375 for it in cells)
        assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_a_slower_host_is_not_blamed_on_a_kernel_that_got_faster():
    before, after = launched(10), launched(8, warps=8, wall_us=90)
    shift = Comparison("wall_us", before.metrics["wall_us"], after.metrics["wall_us"], "regressed", 0.25)
    [cause] = describe_differences(before, after, ({}, {}), [shift])
    assert cause.kind == "host_time"


def test_a_second_checkout_uses_its_own_templates(tmp_path):
    for folder in ("src/kernelgate", "dashboards"):
        shutil.copytree(REPOSITORY / folder, tmp_path / folder)
    program = "from kernelgate.report import html; print(html._find_dashboards_folder())"
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    printed = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert printed.strip() == str(tmp_path / "dashboards")

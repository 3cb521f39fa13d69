"""The reports of a real run whose names and messages try to be markup."""

import os
import pty
import re
import subprocess

import pytest
from browsing import opened
from msgspec.structs import replace
from projects import COMMAND, Project, environment, operator

from benchmarks import seeded_history
from benchmarks.seeded_history import checked, timed
from kernelgate.records.measurement import Summary
from kernelgate.records.result import Comparison
from kernelgate.records.run import Ceilings
from kernelgate.report import html

NASTY = "<img src=x onerror=alert(1)></script>`|[bold]@all"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    sweep = 'grid = { n = [64, 1024, 16384] }\nmodes = ["forward"]'
    entries = operator(f'"{NASTY}"', "sound", more='peers = { torch = "doubling:double" }', perf=sweep)
    return Project(tmp_path_factory.mktemp("reports"), entries + operator("raises", "raises"))


@pytest.fixture(scope="module")
def finished(project):
    return project.kernelgate("perf", "--workers", "0")


def test_the_page_draws_its_sweep_offline_and_keeps_text_as_text(finished):
    with opened(finished.out / "report.html") as page:
        assert "fail" in page.inner_text("h1")
        assert "<script>alert(1)</script>" in page.inner_text("#problems")
        assert NASTY in page.inner_text("figcaption")
        page.wait_for_selector(".chart svg")
        assert page.locator(".chart [aria-label=dot] path").count() == 6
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
    results.append(replace(slow, verdict="regressed", comparisons=[shift], measurement=counted))
    run = replace(seeded_history.run(0, results), ceilings=Ceilings(3e12, {"16-bit": 7e14}))
    (tmp_path / "report.html").write_text(html.render(run))
    with opened(tmp_path / "report.html") as page:
        assert page.locator("#correctness .reason").all_inner_texts() == ["It fails exactly where dtype = fp16"]
        assert "100 µs (99 µs – 101 µs)" in page.inner_text(".spread")
        assert "16-bit: 700 TFLOP/s" in page.text_content("#roofline")
        page.get_by_label("TFLOP/s").check()
        page.wait_for_selector(".chart text:has-text('TFLOP/s')")


def test_markdown_has_users_text_only_inside_code(finished):
    summary = (finished.out / "summary.md").read_text()
    assert "<script>" in summary
    assert "@all" in summary
    prose = re.sub(r"(`+).*?\1", "", summary, flags=re.DOTALL)
    assert not set(prose) & set("<>@[\x1b")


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

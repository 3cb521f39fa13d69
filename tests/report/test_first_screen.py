"""What a reader with one minute finds in the console, the comment and the page.

The tests of every run use two that are made here. They also use each `*.json` in the folder that
KERNELGATE_TEST_REAL_RUNS names, if it is set.
"""

import os
import re
import shlex
import shutil
from pathlib import Path

import cmarkgfm
import pytest
from cmarkgfm.cmark import Options
from msgspec.structs import replace
from support.browsing import opened
from support.commands import run_kernelgate
from support.fake_device import FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST

from benchmarks import seeded_history
from benchmarks.seeded_history import checked, timed
from kernelgate.records.faults import FaultKind
from kernelgate.records.measurement import GpuKernel, Measurement, Summary
from kernelgate.records.notes import Note, Topic
from kernelgate.records.result import Comparison, Finding, Gap, Peer, Reason
from kernelgate.report import console, html, markdown
from kernelgate.report.outline import outline_run
from kernelgate.store.runs import read_run

LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 844}
REAL_RUNS = sorted(Path(folder).glob("*.json")) if (folder := os.getenv("KERNELGATE_TEST_REAL_RUNS")) else []
IGNORES_STRIDES = "torch.as_strided(x, x.shape, (1,)) * 2"
# By operator: the body of its kernel at the base, and after the change.
BODIES = {
    "double": ("x + x", "x * 3"),
    "worse": (IGNORES_STRIDES, f"({IGNORES_STRIDES}, x.fill_(1))[0]"),
    "grown": ("x * 2.5", "x * 4"),
    "old": (IGNORES_STRIDES, f"{IGNORES_STRIDES} + 0"),
    "strided": ("x + x", IGNORES_STRIDES),
    "scratch": ("x + x", "x * 2"),
    "idle": ("x + x", "x + x"),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    manifest = operator_entry("slow", perf="grid.n = [1000, 2000]")
    for op in BODIES:
        more = 'destroys = ["x"]' if op == "scratch" else ""
        manifest += operator_entry(
            op, more, correctness="grid.n = [100, 200]" if op == "double" else "grid.n = 100", perf=None
        )
    files = {f"mine/{op}.py": kernel_source(before, name=op) for op, (before, _) in BODIES.items()}
    files |= {MANIFEST: manifest, "mine/slow.py": kernel_source(name="slow")}
    project = FakeDeviceProject(tmp_path_factory.mktemp("gate") / "project", files)
    project.commit()
    project.change({f"mine/{op}.py": kernel_source(after, name=op) for op, (_, after) in BODIES.items()})
    project.change({"mine/slow.py": kernel_source(name="slow", cost="cost(150)")})
    return project


@pytest.fixture(scope="module")
def gate(project):
    finished = project.gate()
    assert finished.code == 1, finished
    return finished


def make_crowded_run():
    """Return a gate with more of everything than any report has room for."""
    kinds = [kind for kind in FaultKind if kind not in (FaultKind.NONE, FaultKind.UNKNOWN, FaultKind.UNCAPTURED)]
    results = []
    for index in range(120):
        kind, op = kinds[index % len(kinds)], f"an_operator_with_a_rather_long_name_{index % 50}"
        message = f"{kind}: {'output is off in 524,270 of 524,288 elements, ' * 9}limit 2.32e-05"
        finding = Finding("accuracy" if index % 2 else "layout", "failed", message, kind=kind)
        repeat = f"kernelgate correctness --case {op}/n:{index}"
        results.append(replace(checked(op, index, "failed"), message=message, findings=[finding], repeat=repeat))
    results += [replace(checked(f"in_doubt_{index}", 1, "undecided"), message="no result") for index in range(9)]
    results += [replace(checked("weakened", 1, "failed"), findings=[], reason=Reason.WEAKENED)]
    for size in range(1, 30):
        slower = [Comparison("device_us", Summary.exactly(100), Summary.exactly(120), "regressed", 0.03)]
        results.append(replace(timed("slow", size, 120), verdict="regressed", message="slower", comparisons=slower))
        results.append(replace(timed("drifting", size, 120), drift=slower))
    notes = [Note(topic, f"A note on {topic}, number {number}") for topic in Topic for number in range(15)]
    return replace(
        seeded_history.run(0, results),
        command="gate",
        verdict="fail",
        reasons=["121 cases failed"],
        gaps=[Gap(f"gap {number}", Reason.NOT_JUDGED, "a detail\n" * 20) for number in range(20)],
        review=[f"The gate is weakened for operator {number}" for number in range(20)],
        notes=[note.text for note in notes],
        notes_by_topic=notes,
    )


@pytest.fixture(scope="module", params=["gate", "crowded", *REAL_RUNS], ids=lambda source: Path(source).stem)
def run(request):
    if request.param == "crowded":
        return make_crowded_run()
    return read_run(request.getfixturevalue("gate").out / "run.json" if request.param == "gate" else request.param)


def write_page(folder, run):
    (folder / "report.html").write_text(html.render(run))
    return folder / "report.html"


def print_console(run, capsys, monkeypatch, width, is_verbose=False):
    monkeypatch.setenv("COLUMNS", str(width))
    console.print_report(run, Path("report.html"), is_verbose)
    return capsys.readouterr().out


def render_as_github(summary):
    return cmarkgfm.github_flavored_markdown_to_html(
        summary, options=Options.CMARK_OPT_UNSAFE | Options.CMARK_OPT_HARDBREAKS
    )


def list_landmarks(run):
    """Return the words that begin the first problem, the gaps and the next step, as far as a run has them."""
    outline = outline_run(run)
    landmarks = [problem.cause.title for problem in outline.problems[:1]]
    if outline.omissions:
        landmarks.append(outline.omissions_title)
    return [*landmarks, "Next"] if outline.next_step else landmarks


def are_in_order(phrases, text):
    return bool(re.search(".*".join(map(re.escape, phrases)), text, re.DOTALL))


@pytest.mark.parametrize("width", [50, 80, 160])
def test_the_console_fits_sixty_rows_and_has_the_serious_things_in_order(run, capsys, monkeypatch, width):
    text = print_console(run, capsys, monkeypatch, width)
    *lines, verdict, _ = text.splitlines()
    assert sum(max(-(-len(line) // width), 1) for line in text.splitlines()) <= 60
    assert verdict.startswith(f"kernelgate {run.command}: {run.verdict} (")
    # The terminal wraps a command, an address or a line of TOML, so that it can be copied.
    assert [
        line for line in lines if len(line) > width and not line.lstrip().startswith(("$ ", "see file:", "up_to"))
    ] == []
    assert are_in_order([run.verdict.upper(), *list_landmarks(run)], text), text


def test_verbose_prints_every_fault_and_every_note(run, capsys, monkeypatch):
    text = print_console(run, capsys, monkeypatch, 0, is_verbose=True)
    faults = [finding.message for result in run.results for finding in result.findings if finding.verdict == "failed"]
    lines = [line.strip() for message in (*faults, *run.review) for line in message.splitlines()]
    lines += [line.strip() for note in run.notes for line in note.splitlines()]
    assert [line for line in lines if line not in text] == []


def test_the_comment_shows_thirty_lines_and_folds_the_rest(run, tmp_path):
    summary = markdown.render(run)
    assert len(summary.encode()) < 60_000
    shown, folds = summary.partition("<details>")[0], summary.count("<details>")
    assert len([line for line in shown.splitlines() if line and not line.startswith("```")]) + folds <= 30
    (tmp_path / "comment.html").write_text(f'<meta charset="utf-8">{render_as_github(summary)}')
    with opened(tmp_path / "comment.html") as page:
        assert page.locator("body > details").count() == folds
        visible = page.inner_text("body")
    assert len([line for line in visible.splitlines() if line.strip()]) <= 30
    assert are_in_order([run.verdict, *list_landmarks(run)], visible), visible
    assert "**" not in visible


def test_the_page_opens_with_the_serious_things_and_clips_nothing_on_a_phone(run, tmp_path):
    with opened(write_page(tmp_path, run)) as page:
        assert are_in_order([run.verdict, *list_landmarks(run)], page.inner_text("header"))
        for size, screens in ((LAPTOP, 1), (PHONE, 2)):
            page.set_viewport_size(size)
            tops = page.eval_on_selector_all("#glance h2", "(all) => all.map((it) => it.getBoundingClientRect().top)")
            assert max(tops, default=0) < screens * size["height"] or len(outline_run(run).conclusions) > 5

        links = page.eval_on_selector_all("a", "(all) => all.map((it) => it.getAttribute('href'))")
        ids = set(page.eval_on_selector_all("[id]", "(all) => all.map((it) => it.id)"))
        assert [
            link for link in page.evaluate("(all) => all.map(decodeURIComponent)", links) if link[1:] not in ids
        ] == []
        assert "docs/checks.md" not in page.text_content("main")

        page.eval_on_selector_all("details", "(all) => all.forEach((it) => (it.open = true))")
        clipped = """(all) => all.filter((it) => !it.closest("svg, thead, .values") && it.clientWidth
            && (it.scrollWidth > it.clientWidth + 1 || it.getBoundingClientRect().right > innerWidth))
            .map((it) => it.outerHTML.slice(0, 120))"""
        assert page.eval_on_selector_all("body *", clipped) == []


def test_a_gate_sorts_by_level_and_counts_new_worse_and_old_failures_apart(gate):
    order = [
        "3 new failures, 2 worse failures, 1 old failure",
        "Wrong in ordinary use",
        "wrong values",
        "3 cases (2 new, 1 worse)",
        "input changed",
        "Regressed",
        "slower",
        "Wrong in unusual use",
        "wrong with another memory layout",
        "1 case (new) in",
        "2 cases have faults that are at the base too",
    ]
    summary = (gate.out / "summary.md").read_text()
    with opened(gate.out / "report.html") as page:
        for text in (gate.stdout, summary, page.inner_text("header")):
            assert are_in_order(order, text), text
            assert "skipped" not in text
        assert page.locator("#problems .entry").count() == 4
        assert not page.locator("#old .case").first.is_visible()
    assert "old(n=100)" not in gate.stdout + summary
    assert "Operators: 1 passed (scratch); 1 not affected (idle)" in gate.stdout


def test_a_worse_failure_says_what_is_new_in_it(gate):
    with opened(gate.out / "report.html") as page:
        grown, new = page.locator("#problems .news").all_text_contents()
        assert "worse(n=100)" not in page.text_content("#unusual")
        assert "worse(n=100)" in page.text_content("#old")
    assert new == "new in this case: input changed"
    assert re.match(r"worse in this case: wrong values in output \(output: largest error [\d.]+ → [\d.]+", grown)
    assert new in gate.stdout


def test_every_command_on_the_page_repeats_its_problem(project, gate):
    with opened(gate.out / "report.html") as page:
        commands = set(page.locator(".command pre").all_text_contents())
    assert len(commands) >= 7
    for command in commands:
        program, *words = shlex.split(command)
        finished = project.kernelgate(*words)
        failed = [result["id"] for result in finished.run["results"] if result["verdict"] in ("failed", "regressed")]
        assert (program, finished.code, failed) == ("kernelgate", 1, [words[words.index("--case") + 1]]), finished


def test_the_pages_advice_lets_a_case_pass_when_it_is_pasted(project, gate, tmp_path):
    with opened(gate.out / "report.html") as page:
        [accept], [contiguous] = (
            page.locator(f"#{level} .snippet pre").all_text_contents() for level in ("regressed", "unusual")
        )
    pasted = FakeDeviceProject(tmp_path / "project")
    shutil.copytree(project.root, pasted.root, dirs_exist_ok=True)
    pasted.edit(MANIFEST, "[ops.strided]\n", f"{accept}\n[ops.strided]\n{contiguous}\n")
    assert pasted.gate("--op", "slow").code == 0
    assert pasted.kernelgate("correctness", "--op", "strided").code == 0


def test_a_link_unfolds_the_manuals_section_on_a_check(gate):
    with opened(gate.out / "report.html") as page:
        page.click("#glance a:has-text('wrong with another memory layout')")
        page.get_by_role("link", name="About the layout check").click()
        page.wait_for_selector("#check-layout p:has-text('transposed, permuted')")
    [address] = set(re.findall(r"see file://(\S+)#accuracy", gate.stdout))
    assert "## `accuracy`" in Path(address).read_text()


def test_an_operators_row_shows_what_it_lacks(gate, tmp_path):
    option = Note(Topic.OPTIONS, "not guarded with other than the default eps", "double")
    made = read_run(gate.out / "run.json")
    without_reference = replace(checked("plain", 1, "passed"), reason=Reason.NO_REFERENCE)
    made = replace(
        made, results=[*made.results, without_reference], notes_by_topic=[Note(Topic.GUARDED, "", "double", (option,))]
    )
    with opened(write_page(tmp_path, made)) as page:
        lacks = {
            op: page.text_content(f"#operators tr:has(th:has-text('{op}')) .lacks")
            for op in ("scratch", "double", "plain")
        }
    assert "`destroys` lets it overwrite x" in lacks["scratch"]
    assert option.text in lacks["double"] and re.search("not run: .*layout", lacks["double"])
    assert "not checked against a reference" in lacks["plain"]


def test_one_filter_unfolds_its_matches_everywhere_and_finds_tests_and_files(gate, tmp_path):
    made = read_run(gate.out / "run.json")
    found_in = {"old/n:100": "tests/test_legacy.py::test_rows", "double/n:200": "tests/test_legacy.py::test_wide"}
    made = replace(made, results=[replace(result, found_in=found_in.get(result.id, "")) for result in made.results])
    with opened(write_page(tmp_path, made)) as page:
        folds = "(all) => all.map((it) => it.open)"
        before = page.eval_on_selector_all("main details", folds)
        [box] = page.get_by_role("searchbox").all()
        box.fill("test_legacy.py")
        assert page.locator(".case:visible .name code").all_inner_texts() == ["double(n=200)", "old(n=100)"]
        assert (
            page.locator("#operators tbody tr:visible").count()
            == page.locator("#correctness tbody tr:visible").count()
            == 2
        )
        assert not page.locator("#sweeps").is_visible()
        box.fill("test_rows layout")
        assert page.locator(".case:visible .name code").all_inner_texts() == ["old(n=100)"]
        box.fill("nothing like it")
        assert (page.inner_text("main"), page.inner_text("[role=status]")) == ("", "No matches.")
        box.fill("")
        assert page.eval_on_selector_all("main details", folds) == before


def measured(size, **metrics):
    summaries = {name: Summary.exactly(value) for name, value in metrics.items()}
    return replace(timed("norm", size, 1), measurement=Measurement(summaries))


def test_charts_and_figures_agree_with_the_verdict(tmp_path, capsys, monkeypatch):
    comparisons = [
        Comparison("host_us", Summary.exactly(84), Summary.exactly(78), "unchanged", 0.12),
        Comparison("wall_us", Summary.exactly(32), Summary.exactly(49), "unchanged", 0.25),
    ]
    drift = [Comparison("device_us", Summary.exactly(8), Summary.exactly(10), "regressed", 0.03)]
    peers = {name: Peer(Measurement({"device_us": Summary.exactly(time)})) for name, time in (("a", 5), ("b", 30))}
    details = {"comparisons": comparisons, "peers": peers}
    results = [replace(measured(size, device_us=10, wall_us=49, host_us=142), **details) for size in (1, 2)]
    results.append(replace(measured(1, device_us=10), id="alone", op="alone", drift=drift))
    made = seeded_history.run(0, results)
    with opened(write_page(tmp_path, made)) as page:
        assert page.locator("#sweeps figcaption b").all_inner_texts() == ["norm"]
        page.get_by_label("host time").check()
        page.wait_for_selector(".chart text:has-text('80 µs')")
        page.click("#sweeps summary")
        page.wait_for_selector("#sweeps td")
        assert set(page.locator("#sweeps td:nth-child(3)").all_inner_texts()) == {"84 µs", "78 µs"}
        figures = page.inner_text("#figures")
        assert "142" not in figures
        assert "+53.1% (changes of up to 20 µs do not count)" in figures
        assert "2.00× slower than a, 3.00× faster than b" in figures
        assert "drift +25.0%" in figures
        page.get_by_label("GB/s").check()
        assert page.locator("#sweeps figure:visible").count() == 0
        assert "1 of 1 charts" in page.inner_text("#uncharted")
        drifted = page.inner_text("#drift")
    for text in (drifted, markdown.render(made), print_console(made, capsys, monkeypatch, 100)):
        assert are_in_order(["Drifted", "alone(n=1) forward: device time 8 µs → 10 µs"], text)


def test_an_interpreted_kernel_is_not_set_beside_its_peers():
    interpreted = Measurement({"wall_us": Summary.exactly(10)}, kernels=[GpuKernel("rows", 1)], seed=0)
    peers = {"eager": Peer(Measurement({"wall_us": Summary.exactly(30)}))}
    results = [replace(timed("norm", size, 1), measurement=interpreted, peers=peers) for size in (1, 2)]
    assert "eager" not in html.render(seeded_history.run(0, results))


def test_the_keyboards_focus_is_never_under_the_charts_buttons(tmp_path):
    results = [timed(f"op{index}", size, size) for index in range(5) for size in (1, 2)]
    with opened(write_page(tmp_path, seeded_history.run(0, results))) as page:
        page.set_viewport_size({"width": 360, "height": 640})
        for chart in page.locator("#sweeps .chart").all():
            chart.scroll_into_view_if_needed()
            chart.locator("summary").wait_for()
        page.locator("#figures summary").focus()
        is_on_top = """() => {
            const { left, top } = document.activeElement.getBoundingClientRect();
            return document.activeElement.contains(document.elementFromPoint(left + 4, top + 4));
        }"""
        for _ in range(5):
            # What gets the focus next now lies just under the buttons.
            page.evaluate("scrollBy(0, document.activeElement.getBoundingClientRect().top - 340)")
            page.keyboard.press("Shift+Tab")
            assert page.evaluate(is_on_top)


def test_an_operator_whose_run_broke_off_is_not_listed_as_passed():
    not_run = replace(checked("cut", 2, "skipped"), findings=[], reason=Reason.NO_RESULT)
    run = seeded_history.run(0, [checked("whole", 1, "passed"), checked("cut", 1, "passed"), not_run])
    assert outline_run(run).quiet_operators == {"passed": ["whole"]}


def test_no_list_drops_entries_in_silence(capsys, monkeypatch):
    crowded = make_crowded_run()
    for text in (print_console(crowded, capsys, monkeypatch, 100), markdown.render(crowded).partition("<details>")[0]):
        review = text.partition("This change alters the gate")[2].partition("Wrong in")[0]
        [rest] = re.findall(r"… and (\d+) more", review)
        assert review.count("The gate is weakened") + int(rest) == len(crowded.review)
    assert "A comment has no room for the rest" in markdown.render(crowded)


def test_the_flags_for_details_and_for_the_version(project):
    assert "old(n=100)" in project.gate("--op", "old", "-v").stdout
    done = run_kernelgate("--version")
    assert done.returncode == 0 and re.fullmatch(r"kernelgate \d+\.\d+\S*\n", done.stdout)

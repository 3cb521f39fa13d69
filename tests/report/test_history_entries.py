"""The history site's entries in a browser: what each holds, their order, and how they fit a phone."""

import math
import os
import random
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect
from support.browsing import opened
from support.commands import run_kernelgate
from support.paths import SAMPLES

from benchmarks import seeded_history
from benchmarks.seeded_history import checked, commit, timed
from kernelgate.records.faults import FaultKind
from kernelgate.records.measurement import Summary
from kernelgate.records.result import Comparison, Finding, Reason
from kernelgate.records.run import Environment, Scope
from kernelgate.store.runs import add_to_history

H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"
NIGHTS = 40
# Each GPU gets the new Triton on a night of its own.
UPGRADED = {H100: 12, A100: 15}
FIRST_STEP, SECOND_STEP, BAD_COMMIT, CRASHED, MISLAID = 8, 24, 30, 35, 5
LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 375, "height": 667}

# A folder with first-run.json, red-gate.json and slower.json, which are runs on real libraries and GPUs.
REAL_RUNS = os.getenv("KERNELGATE_TEST_REAL_RUNS")
needs_real_runs = pytest.mark.skipif(not REAL_RUNS, reason="KERNELGATE_TEST_REAL_RUNS names no folder of real runs")


def against_baseline(op, size, factor):
    """Return a perf result that is `factor` times its baseline, with the verdict of a limit of 3%."""
    result = timed(op, size, size * factor)
    verdict = "regressed" if factor > 1.03 else "unchanged"
    comparison = Comparison("device_us", Summary.exactly(size), Summary.exactly(size * factor), verdict, 0.03)
    return replace(result, verdict=verdict, comparisons=[comparison], message=f"device time {factor - 1:+.1%}")


def with_faults(op, size, *findings):
    """Return a correctness result with these findings, which has failed if one of them has."""
    verdict = "failed" if any(finding.verdict == "failed" for finding in findings) else "passed"
    return replace(checked(op, size, verdict), findings=list(findings), message="the first finding's words")


def fault(check, kind, detail, **figures):
    """Return a failed finding."""
    return Finding(check, "failed", f"{kind}: {detail}", kind=kind, **figures)


def results_of(night, hardware, rng):
    """Return the results of one night on one GPU."""

    def since(first_night, factor):
        return factor if night >= first_night else 1

    factors = {
        ("twice", 64): since(FIRST_STEP, 1.1) * since(SECOND_STEP, 1.5),
        ("creeping", 64): math.exp(0.003 * night),
        ("tonight", 64): since(NIGHTS - 1, 1.2),
        ("attention", 64): since(BAD_COMMIT, 1.25),
        ("attention", 128): since(BAD_COMMIT, 1.8 if hardware == A100 else 1.3),
    }
    factors |= {(f"op{n}", 64): since(UPGRADED[hardware], 1.06) for n in range(4)}
    results = [against_baseline(op, size, factor * rng.gauss(1, 0.002)) for (op, size), factor in factors.items()]

    right = Finding("accuracy", "passed")
    mislaid = fault("layout", FaultKind.WRONG_WITH_LAYOUT, "x is transposed")
    for size in (1, 2):
        findings = [right, mislaid if night >= MISLAID else Finding("layout", "passed")]
        if night >= BAD_COMMIT:
            wrong = fault("accuracy", FaultKind.WRONG_VALUES, f"{size} rows are off", error=50.0 * size, limit=1.0)
            findings = [wrong, Finding("layout", "skipped", reason=Reason.AFTER_FAILURE)]
        results.append(with_faults("attention", size, *findings))
    stray = fault("memory", FaultKind.READ_OUTSIDE, "past the end of x")
    results.append(with_faults("norm", 1, right, stray if night >= BAD_COMMIT else Finding("memory", "passed")))
    crashes = night >= CRASHED and hardware == A100
    results.append(with_faults("scan", 1, fault("accuracy", FaultKind.CRASH, "signal 11") if crashes else right))
    return [replace(result, hardware=hardware) for result in results]


def write_history(store):
    """Store the nightly runs of two GPUs, in which each kind of fault and slowdown has a known cause."""
    rng = random.Random(0)
    for night in range(NIGHTS):
        for hour, hardware in enumerate((H100, A100)):
            triton = "3.7.1" if night >= UPGRADED[hardware] else "3.6.0"
            run = seeded_history.run(4 * night + hour, results_of(night, hardware, rng))
            environment = Environment("cuda", hardware, "cupti", versions={"triton": triton})
            details = {"commit": commit(night), "subject": f"Change {night}", "scope": Scope()}
            add_to_history(store, replace(run, environment=environment, **details))


def build_site(store):
    """Build the site of a store beside it, and return the path of its page."""
    built = run_kernelgate("dashboard", "--store", store)
    assert built.returncode == 0, built.stderr
    return store.parent / "dashboard/index.html"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    store = tmp_path_factory.mktemp("two-gpus") / "history"
    write_history(store)
    assert run_kernelgate("import", SAMPLES / "liger.csv", "--store", store).returncode == 0
    return build_site(store)


def read_entries(page):
    """Unfold every entry, and return the heading and the whole text of each."""
    for summary in page.locator("#events summary").all():
        summary.click()
    expect(page.locator("#events details > summary:only-child")).to_have_count(0)
    headings = page.locator("#events h3").all_inner_texts()
    return list(zip(headings, page.locator("#events li").all_inner_texts(), strict=True))


@pytest.fixture(scope="module")
def entries(site):
    with opened(site) as page:
        return read_entries(page)


def entries_with(entries, words):
    """Return the text of each entry that has these words."""
    return [text for _, text in entries if words in text]


def commit_range(night):
    """Return the range of commits of one night, as the site writes it."""
    return f"{commit(night - 1)[:10]}..{commit(night)[:10]}"


def test_crashes_and_wrong_values_come_first_and_then_slowdowns_by_size(entries):
    expected = [
        ("crash or hang", "scan/n:1"),
        ("wrong values, in 2 cases", "attention/n:2"),
        ("read outside a tensor", "norm/n:1"),
        ("wrong with another memory layout, in 2 cases of attention in unusual use", "attention/n:1"),
        ("device time up to +", "attention/n:128/forward"),
        ("device time up to +", "twice/n:64"),
        ("device time up to +", "tonight/n:64"),
        ("device time up to +", "creeping/n:64"),
        ("device time up to +", "twice/n:64"),
        ("device time up to +", "op0/n:64"),
    ]
    assert len(entries) == len(expected), entries
    for (heading, text), (start, case) in zip(entries, expected, strict=True):
        assert (heading.startswith(start), case in text) == (True, True), text
    sizes = [float(heading.split("+")[1].split("%")[0]) for heading, _ in entries[4:]]
    assert sizes == pytest.approx([80, 50, 20, 12.7, 10, 6], abs=1)


def test_one_commit_is_an_entry_for_each_kind_of_fault_and_each_case_has_its_own_message(entries):
    wrong, stray, slower = entries_with(entries, commit_range(BAD_COMMIT))
    assert wrong.index("2 rows are off") < wrong.index("1 rows are off")
    assert ("past the end" in stray, "rows are off" in stray + slower, "forward" in wrong) == (True, False, False)
    assert not entries_with(entries, "the first finding's words")


def test_a_fault_that_a_later_one_hides_keeps_its_own_commit(entries):
    [mislaid] = entries_with(entries, "x is transposed")
    assert commit_range(MISLAID) in mislaid


def test_a_commit_and_an_upgrade_are_each_one_entry_across_gpus_with_the_worst_figure(entries):
    [slower] = entries_with(entries, "attention/n:128/forward")
    assert slower.index(f"{A100} (+") < slower.index(f"{H100} (+")
    assert "--case attention/n:128/forward --device cuda --gpu A100" in slower
    [upgrade] = entries_with(entries, "op0/n:64")
    for words in ("in 4 cases", "triton 3.6.0 → 3.7.1", H100, A100, commit_range(12), commit_range(15)):
        assert words in upgrade


def test_a_drift_is_not_blamed_on_the_commit_at_which_it_crossed_the_limit(entries):
    [drift] = entries_with(entries, "creeping/n:64")
    assert ("little by little" in drift, "over the limit" in drift, "bisect" in drift) == (True, True, False)


def test_a_later_step_is_not_added_to_an_earlier_one(entries):
    larger, smaller = entries_with(entries, "twice/n:64")
    assert (commit_range(SECOND_STEP) in larger, commit_range(FIRST_STEP) in smaller) == (True, True)
    assert not entries_with(entries, "+65")


def test_a_chart_marks_only_the_runs_in_which_its_own_metric_was_over_the_limit(site):
    with opened(site) as page:
        page.locator("#events").get_by_role("link", name="tonight/n:64").first.click()
        page.wait_for_selector("#case svg")
        crosses = [chart.locator("[aria-label=dot] path").count() for chart in page.locator("#case figure").all()]
        assert crosses == [1, 0]


def test_the_headline_counts_only_the_projects_own_runs_and_leads_to_its_cases(site):
    with opened(site) as page:
        assert page.inner_text("#headline").split("\n\n")[1:] == [
            "26 cases: 7 broken, 18 over the limit, 16 with steps, 2 drifting",
            "80 runs, 2026-01-01 to 2026-02-09",
        ]
        page.get_by_role("link", name="7 broken").click()
        expect(page.locator("#events li")).to_have_count(4)
        assert page.locator("#cases tbody tr").count() == 7


def test_an_imported_case_shows_the_latest_figure_of_each_metric(tmp_path):
    header, speed, *_ = (SAMPLES / "liger.csv").read_text().splitlines()
    memory = speed.replace("speed,ms", "memory,MB").replace("0.0135", "64").replace("2024-09-03", "2024-09-05")
    (tmp_path / "liger.csv").write_text("\n".join([header, speed, memory]))
    assert run_kernelgate("import", tmp_path / "liger.csv", "--store", tmp_path / "history").returncode == 0
    with opened(build_site(tmp_path / "history")) as page:
        assert page.inner_text("#headline .reason") == "No case of the project's own"
        assert page.inner_text("#imported .latest").split("\n") == [
            "13.5 µs",
            "wall time, 2024-09-03",
            "64 MiB",
            "peak memory",
        ]
        page.locator("#imported tbody a").click()
        page.wait_for_selector("#case figure")
        captions = page.locator("#case figcaption").all_inner_texts()
        assert captions == ["wall time 13.5 µs on 2024-09-03", "peak memory 64 MiB on 2024-09-05"]


_FIND_CLIPPED = """() => [...document.querySelectorAll("body *:not(option, svg *), svg text")].filter((node) => {
  const box = node.getBoundingClientRect();
  const frame = (node.ownerSVGElement ?? document.documentElement).getBoundingClientRect();
  const isOutside = box.left < frame.left - 1 || box.right > frame.right + 1;
  const overflows = !node.closest("svg") && node.clientWidth && node.scrollWidth > node.clientWidth + 4;
  return box.width && (isOutside || overflows);
}).map((node) => node.outerHTML.slice(0, 200))"""
_IS_FOCUS_SEEN = """() => {
  const node = document.activeElement;
  const [box] = node.getClientRects();
  const [x, y] = [box.left + box.width / 2, box.top + Math.min(box.height / 2, 10)];
  return node === document.body || node.contains(document.elementFromPoint(x, y));
}"""


def check_fit_on_a_phone(page):
    """Check that the first entry begins on a phone's first screen, and that no text or focus is cut off."""
    page.set_viewport_size(PHONE)
    page.reload()
    heading = page.locator("#events h3").first.bounding_box()
    assert heading["y"] + heading["height"] < PHONE["height"]
    for _ in range(60):
        page.keyboard.press("Tab")
        assert page.evaluate(_IS_FOCUS_SEEN), page.evaluate("document.activeElement.outerHTML")
    page.get_by_text("More filters").click()
    read_entries(page)
    assert page.evaluate(_FIND_CLIPPED) == []


def test_on_a_phone_no_text_is_clipped_and_the_focus_is_never_hidden(site):
    with opened(site) as page:
        check_fit_on_a_phone(page)
        page.locator("#events").get_by_role("link", name="twice/n:64").first.click()
        page.locator("#case figure summary").first.click()
        page.wait_for_selector("#case td")
        assert page.evaluate(_FIND_CLIPPED) == []


def site_of_real_run(tmp_path, name):
    """Build a site from one of the real runs, and return the path of its page."""
    (tmp_path / "history").mkdir()
    shutil.copy(Path(REAL_RUNS, name), tmp_path / "history")
    return build_site(tmp_path / "history")


@needs_real_runs
def test_a_real_first_run_shows_its_serious_faults_before_the_many_minor_ones(tmp_path):
    with opened(site_of_real_run(tmp_path, "first-run.json")) as page:
        assert "31 broken" in page.inner_text("#headline")
        headings = [heading for heading, _ in read_entries(page)]
        assert sorted(headings[:3]) == ["missing gradient", "race", "wrong gradient"]
        assert all(heading.endswith("in unusual use") for heading in headings[3:])
        assert len(set(headings)) == len(headings)
        check_fit_on_a_phone(page)


@needs_real_runs
def test_each_entry_of_a_real_red_run_holds_one_kind_of_fault(tmp_path):
    with opened(site_of_real_run(tmp_path, "red-gate.json")) as page:
        read_entries(page)
        for item in page.locator("#events li").all():
            kind = item.locator("h3 b").inner_text()
            messages = item.locator(".message").all_inner_texts()
            assert messages and all(kind in message for message in messages), kind
        check_fit_on_a_phone(page)


@needs_real_runs
def test_a_real_slowdown_is_one_entry_with_its_worst_figures(tmp_path):
    with opened(site_of_real_run(tmp_path, "slower.json")) as page:
        [(heading, _)] = read_entries(page)
        assert heading.startswith("device time up to +")
        assert "peak memory up to 2.0×" in heading
        check_fit_on_a_phone(page)

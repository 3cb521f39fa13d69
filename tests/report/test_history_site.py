"""The history site in a browser, on a repository with side branches, and runs of every misleading kind."""

import random
import subprocess
import sys

import pytest
from msgspec import UNSET
from msgspec.structs import replace
from support.browsing import opened
from support.commands import COMMAND, environment, run_kernelgate
from support.fake_device import FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST, SampleProject

from benchmarks import seeded_history
from benchmarks.seeded_history import checked, timed
from kernelgate.records.result import Finding
from kernelgate.records.run import Scope
from kernelgate.store.runs import write_run

DAYS, UPGRADE, SLOWED, REVERTED, BROKEN = 90, 30, 10, 20, 80
NAN = [
    Finding("accuracy", "failed", "wrong values", tensor="output", error=0.0, limit=1.0),
    Finding("accuracy", "passed", tensor="x.grad", error=0.028, limit=1.0),
]


def results_of(day, rng):
    def noisy(op, size, factor):
        return timed(op, size, size * factor * rng.gauss(1, 0.01))

    results = [noisy(f"op{n % 8}", 100 + n, 1.05 if day >= UPGRADE else 1) for n in range(40)]
    results += [noisy("reverted", 64, 1.6 if SLOWED <= day < REVERTED else 1)]
    results += [noisy("creeping", 64, 1.005 ** max(day - 60, 0)), noisy("recent", 64, 1.3 if day >= 70 else 1)]
    results += [checked("sound", n, "passed") for n in range(4)]
    results += [checked("deleted", 1, "failed" if day >= 40 else "passed")] * (day < 50)
    results += [replace(checked("erring", 1, "error"), findings=[]) if day >= 85 else checked("erring", 1, "passed")]
    nan = replace(checked("nan", 1, "failed"), findings=NAN)
    return [*results, nan if day >= BROKEN else checked("nan", 1, "passed")]


class Past:
    """A commit and a run for each day. Runs of the last release record neither their branch nor their filters."""

    def __init__(self, folder, is_recorded):
        self.project, self.store, self._is_recorded = SampleProject(folder / "project"), folder / "history", is_recorded
        self.project.commit()
        stream = "".join(
            f"commit refs/heads/{branch}\nmark :{day + 1}\ncommitter A <a@example.invalid> {1767225600 + day * 86400} "
            f"+0000\ndata <<.\nChange {day}\n.\n" + f"from :{min(day, DAYS - 5)}\n" * (branch == "side")
            for day, branch in enumerate(["trunk"] * DAYS + ["side"])
        )
        subprocess.run(["git", "fast-import", "--quiet"], cwd=self.project.root, input=stream, text=True, check=True)
        self.project.git("update-ref", "refs/heads/main", "trunk")
        self.commits = [
            *self.project.git("rev-list", "--reverse", "main").split(),
            self.project.git("rev-parse", "side"),
        ]
        rng = random.Random(0)
        for day in range(DAYS):
            self.add(day, day, results_of(day, rng))
        mended, spoilt = [checked("nan", 1, "passed")], [checked("sound", 0, "failed")]
        self.add(DAYS, DAYS - 1, mended + spoilt, dirty=True)
        self.add(DAYS + 1, DAYS, mended + spoilt, branch="side")
        for later in (2, 3):  # an old commit again, with today's Triton
            self.add(DAYS + later, 5, results_of(UPGRADE + 1, rng), triton="3.7.1")

    def add(self, day, commit, results, triton=None, branch="main", **details):
        run = seeded_history.run(4 * day, results, triton or ("3.7.1" if commit >= UPGRADE else "3.6.0"))
        committed = seeded_history.run(4 * commit, []).started
        recorded = (
            {"branch": branch, "committed": committed, "scope": Scope()} if self._is_recorded else {"scope": UNSET}
        )
        run = replace(run, commit=self.commits[commit], subject=f"Change {commit}", **recorded | details)
        write_run(self.store / f"{day}.json", run)

    def command(self, *arguments, cwd=None):
        words = [*COMMAND, *arguments, "--store", self.store]
        return subprocess.run(words, cwd=cwd or self.project.root, env=environment(), capture_output=True, text=True)

    def site(self, *arguments, cwd=None):
        built = self.command("dashboard", *arguments, cwd=cwd)
        assert built.returncode == 0, built.stderr
        return opened(self.store.parent / "dashboard/index.html")

    def range(self, day):
        return f"{self.commits[day - 1][:10]}..{self.commits[day][:10]}"


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    return Past(tmp_path_factory.mktemp("past"), is_recorded=False)


@pytest.mark.parametrize("known_from", ["git", "the runs"])
def test_each_cause_is_told_once_and_the_worst_first(past, tmp_path, known_from):
    past = past if known_from == "git" else Past(tmp_path, is_recorded=True)
    with past.site(cwd=None if known_from == "git" else tmp_path) as page:
        assert "1 broken, 1 not checked, " in page.inner_text("header")
        assert "1 drifting; 1 removed" in page.inner_text("header")
        items = page.locator("#events li").all_inner_texts()
    good, bad = past.range(BROKEN).split("..")
    expected = [
        ["broken", "nan/n:1", f"kernelgate bisect --good {good} --bad {bad} --case nan/n:1"],
        ["▲ step", "recent/n:64", past.range(70)],
        ["▲ drift", "creeping/n:64", "little by little from 2026-0"],
        ["in 40 cases of 8 operators", "triton 3.6.0 → 3.7.1", past.range(UPGRADE), "--base-python"],
        ["not checked since 2026-03-26", "erring/n:1", "last ran on 2026-03-31"],
        ["undoing", past.range(REVERTED)],
        ["undone", past.range(SLOWED), f"undone by {past.commits[REVERTED][:10]}"],
    ]
    assert len(items) == len(expected), items
    assert [[it for it in words if it not in text] for words, text in zip(expected, items, strict=True)] == [[]] * 7


def test_nan_has_no_share_of_a_limit_and_charts_have_dates_and_the_limit(past):
    with past.site() as page:
        row = page.locator("#cases tr:has-text('nan/n:1')")
        assert "of its limit" not in row.inner_text()
        assert "2026-03-31" in row.inner_text()
        row.locator("a").click()
        chart = page.wait_for_selector("#case figure svg").text_content()
        assert "2026-01-01" in chart and "limit" in chart
        assert "failed, with no value" in page.inner_text("#case figcaption")
        page.locator("#case summary").press("Enter")
        page.wait_for_selector("#case td:has-text('Change 89')")


def test_search_finds_commits_versions_and_gpus_and_says_when_it_finds_nothing(past):
    with past.site() as page:

        def found(query):
            page.get_by_label("Search").fill(query)
            return page.inner_text("#events")

        assert "recent/n:64" in found(past.commits[70][:8])
        assert "nan/n:1" not in found(past.commits[70][:8])
        assert "in 40 cases" in found("triton 3.7.1")
        assert "nan/n:1" in found("h100 nan")
        assert "matches 1 run, and no change was found there" in found(past.commits[3])
        assert "Nothing matches “mi300x”" in found("mi300x")


def test_back_keeps_the_readers_place_also_on_a_phone(past):
    with past.site() as page:
        page.set_viewport_size({"width": 375, "height": 600})
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        link = page.locator("#cases tbody a").nth(30)
        for go_back in (page.go_back, page.get_by_role("link", name="All cases").click):
            link.scroll_into_view_if_needed()
            top = page.evaluate("scrollY")
            link.press("Enter")
            page.wait_for_selector("#case svg")
            go_back()
            page.wait_for_selector("#overview")
            assert (page.evaluate("scrollY"), page.evaluate("document.activeElement.textContent")) == (
                top,
                link.inner_text(),
            )


def test_another_branch_is_followed_when_it_is_asked_for(past):
    assert "broken: failed" in past.command("history", "sound/n:0", "--branch", "side").stdout
    assert "broken" not in past.command("history", "sound/n:0").stdout
    refused = past.command("dashboard", "--branch", "nowhere")
    assert (refused.returncode, "no stored run is known to be of 'nowhere'" in refused.stderr) == (2, True)


def header_of(tmp_path, runs):
    """Each run is its results, and then any other fields."""
    for index, (results, details) in enumerate(runs):
        run = replace(seeded_history.run(index, results), **{"scope": Scope()} | details)
        write_run(tmp_path / f"history/{index}.json", run)
    subprocess.run([*COMMAND, "dashboard", "--store", "history"], cwd=tmp_path, env=environment(), check=True)
    with opened(tmp_path / "dashboard/index.html") as page:
        return page.get_attribute("header", "class"), page.inner_text("header")


SOUND, WRONG = checked("a", 1, "passed"), checked("a", 2, "failed")
STRAY = replace(WRONG, findings=[Finding("memory", "failed")])


@pytest.mark.parametrize(
    ("runs", "tone", "words"),
    [
        ([([SOUND, WRONG], {}), ([SOUND], {})], "pass", "1 removed"),
        ([([SOUND, WRONG], {}), ([SOUND], {"scope": Scope(["-k n:1"])})], "fail", "1 broken"),
        ([([SOUND, WRONG], {"scope": Scope(is_nightly=True)}), ([SOUND], {})], "fail", "1 broken"),
        ([([SOUND, WRONG], {}), ([SOUND], {"seed": 1})], "fail", "1 broken"),
        ([([SOUND, WRONG], {}), ([SOUND], {"command": "adopt"})], "fail", "1 broken"),
        ([([STRAY], {}), ([checked("a", 2, "passed")], {"scope": Scope(["--check accuracy"])})], "fail", "1 broken"),
        ([([SOUND], {}), *[([], {"verdict": "undecided", "reasons": ["no GPU"]})] * 5], "undecided", "last 5 runs"),
    ],
    ids=[
        "removed",
        "filtered out",
        "nightly",
        "drawn by a seed",
        "not adopted",
        "not rechecked",
        "nights without a result",
    ],
)
def test_the_headline_for_a_case_that_is(tmp_path, runs, tone, words):
    shown, text = header_of(tmp_path, runs)
    assert (shown, words in text) == (tone, True), text


@pytest.mark.parametrize(
    "commands",
    [
        ["correctness -x"],
        ["correctness --manifest suites/second.toml"],
        ["correctness --shard 1/2", "merge"],
    ],
    ids=["stops at its first failure", "is of another manifest", "lacks a share"],
)
def test_broken_cases_are_not_taken_for_removed_by_a_run_that(tmp_path, commands):
    files = {
        MANIFEST: operator_entry(correctness="grid.n = [10, 20, 30, 40]"),
        "mine/double.py": kernel_source("3 * x"),
    }
    project = FakeDeviceProject(
        tmp_path / "p", files | {"suites/second.toml": operator_entry("other", kernel="mine.plain:double")}
    )
    store = ["--store", str(tmp_path / "history")]
    finished = project.kernelgate("correctness", *store)
    for command in commands:
        if command == "merge":
            assert run_kernelgate("merge", finished.out, "--out", tmp_path / "merged", *store).returncode == 1
        else:
            finished = project.kernelgate(*command.split(), *store)
    text = header_of(tmp_path, [])[1]
    assert ("4 broken" in text, "removed" in text) == (True, False), text


def test_imported_tests_keep_their_names_and_are_set_apart(tmp_path):
    (tmp_path / "test_speed.py").write_text(
        "import pytest\n@pytest.mark.parametrize('n', ['a b'])\ndef test_sum(benchmark, n): benchmark(len, n)"
    )
    timing = ["-m", "pytest", "--benchmark-json=theirs.json", "--benchmark-max-time=0.001"]
    subprocess.run([sys.executable, *timing], cwd=tmp_path, env=environment(), check=True)
    importing = [*COMMAND, "import", "theirs.json", "--store", "history"]
    subprocess.run(importing, cwd=tmp_path, env=environment(), check=True)
    header = header_of(tmp_path, [([SOUND], {})])[1]
    assert header.split("\n\n")[1:] == ["1 case: nothing is broken or has changed", "1 run, 2026-01-01"]
    with opened(tmp_path / "dashboard/index.html") as page:
        assert page.locator("#imported code").all_inner_texts() == ["test_speed.py::test_sum[a b]"]
        assert page.locator("#cases code").all_inner_texts() == ["a/n:1"]

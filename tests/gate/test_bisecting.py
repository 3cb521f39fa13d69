"""`kernelgate bisect` on real histories."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_device import REFERENCE_SOURCE, FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST, SampleProject, sample_entry

from kernelgate.gate.bisecting import find_first_bad_commits

DOUBLE, CHECKED, TIMED = "mine/double.py", "double/n:100", "double/n:1000/forward"
SOUND, WRONG, BROKEN = kernel_source(), kernel_source("x * 3"), "def double(x:"


def costing(microseconds):
    return kernel_source(cost=f"cost({microseconds})")


def history(tmp_path, *kernels, files=None):
    """A commit for each text of the kernel, or for each change of several files."""
    project, commits = FakeDeviceProject(tmp_path / "project", files), []
    for number, change in enumerate(kernels):
        project.change((change if isinstance(change, dict) else {DOUBLE: change}) | {"notes.txt": str(number)})
        project.commit()
        commits.append(project.git("rev-parse", "HEAD"))
    return project, commits


def bisected(project, good, case):
    finished = project.kernelgate("bisect", "--good", good, "--case", case)
    return finished, finished.stdout.splitlines()[-1]


def test_a_wrong_result_is_found_past_commits_that_cannot_run_and_the_work_tree_is_left_alone(tmp_path):
    project, commits = history(tmp_path, SOUND, SOUND, SOUND, BROKEN, kernel_source("y"), SOUND, WRONG, WRONG)
    project.change({DOUBLE: "uncommitted"})
    before = project.git("status", "--porcelain"), project.git("reflog", "--all")
    finished, last = bisected(project, commits[0], CHECKED)
    assert (finished.code, last) == (0, f"First bad commit: {commits[6]}"), finished
    assert "wrong values" in finished.stdout.split("Report:")[1]
    assert "skipped: " in finished.stdout
    assert (project.git("status", "--porcelain"), project.git("reflog", "--all")) == before


def test_a_slowdown_ends_with_its_cause_against_the_parent(tmp_path):
    project, commits = history(tmp_path, *map(costing, (100, 100, 101)), WRONG, *map(costing, (101, 107, 107)))
    finished, last = bisected(project, commits[0], TIMED)
    assert (finished.code, commits[5] in last) == (0, True), finished
    assert "what changed: scale: 101 µs → 107 µs" in finished.stdout.split("Report:")[1]


def test_commits_that_are_identical_on_the_device_are_good(tmp_path):
    def seen_whole(microseconds):
        return kernel_source(cost=f"cost({microseconds}, host_us=30)", before="meter.not_torchs = frozenset()")

    project, commits = history(tmp_path, *map(seen_whole, (100, 100, 100, 100, 110)))
    finished, last = bisected(project, commits[0], TIMED)
    assert (finished.code, commits[4] in last, "skipped:" in finished.stdout) == (0, True, False), finished


def test_a_slowdown_that_built_up_is_said_to_have(tmp_path):
    project, commits = history(tmp_path, *map(costing, (100, 102, 104, 106)))
    finished, last = bisected(project, commits[0], TIMED)
    assert (commits[2] in last, "this built up since" in finished.stdout) == (True, True), finished


@pytest.mark.parametrize(
    ("kernels", "case", "words"),
    [
        ((SOUND, SOUND, BROKEN, WRONG), CHECKED, "The first bad commit is one of 2"),
        ((SOUND, SOUND), TIMED, "no worse at"),
        ((WRONG, WRONG), CHECKED, "does not pass at --good either"),
        ((BROKEN, costing(200)), TIMED, "does not pass at --good either"),
    ],
)
def test_without_a_single_commit_it_is_undecided(tmp_path, kernels, case, words):
    project, commits = history(tmp_path, *kernels)
    finished, last = bisected(project, commits[0], case)
    assert (finished.code, words in finished.stdout, last) == (3, True, "No single commit was found."), finished
    assert "one of" not in words or all(commit in finished.stdout for commit in commits[2:])


def test_old_commits_get_todays_manifest_and_suite_and_are_built(tmp_path):
    generated = kernel_source("x * FACTOR", before="from .built import FACTOR")
    first = {DOUBLE: generated, "factor.txt": "FACTOR = 2", MANIFEST: None, "mine/plain.py": None}
    manifest = 'build = "cp factor.txt mine/built.py"\n' + operator_entry(kernel="suites.wrapping:double")
    suite = {
        MANIFEST: manifest,
        "mine/plain.py": REFERENCE_SOURCE,
        "suites/wrapping.py": "from mine.double import double",
    }
    changes = first, {"factor.txt": None}, {"factor.txt": "FACTOR = 2"}, {"factor.txt": "FACTOR = 3"}, suite
    project, commits = history(tmp_path, *changes)
    finished, last = bisected(project, commits[0], CHECKED)
    assert (finished.code, commits[3] in last) == (0, True), finished


@pytest.mark.parametrize("culprit", ["on the branch", "the merge"])
def test_a_branch_that_began_before_the_good_commit_is_blamed_only_for_what_it_did(tmp_path, culprit):
    at_first = 100 if culprit == "on the branch" else 200
    project, commits = history(tmp_path, costing(at_first), costing(100))
    project.git("switch", "-qc", "side", commits[0])
    for number, cost in enumerate((at_first, 200, 200)):
        project.change({DOUBLE: costing(cost), "side.txt": str(number)})
        project.commit()
    project.git("switch", "-q", "main")
    project.git("merge", "--no-commit", "--strategy=ours", "side")
    project.change({DOUBLE: costing(200)})
    project.commit()
    finished, last = bisected(project, commits[1], TIMED)
    assert project.git("rev-parse", "side~1" if culprit == "on the branch" else "main") in last, finished


def test_through_ray_counted_work_leads_to_the_commit(tmp_path):
    project = SampleProject(tmp_path, sample_entry("a", "sound"))
    project.commit()
    good = project.git("rev-parse", "HEAD")
    for number in range(3):
        project.write("notes.txt", str(number))
        if number == 1:
            project.edit("doubling.py", "def sound(x):\n", "def sound(x):\n    x = x.clone()\n")
        project.commit()
    finished = project.kernelgate("bisect", "--good", good, "--case", "a/n:65536/forward")
    assert (finished.code, project.git("rev-parse", "HEAD~1") in finished.stdout.splitlines()[-1]) == (0, True), (
        finished
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--good", "nowhere"], "--good: git knows no commit 'nowhere'"),
        (["--good", "HEAD", "--bad", "HEAD~1"], "is not an earlier commit"),
        (["--good", "HEAD~1", "--case", TIMED], "one case"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, words):
    finished = history(tmp_path, SOUND, SOUND)[0].kernelgate("bisect", "--case", CHECKED, *arguments)
    assert (finished.code, words in finished.stderr) == (2, True), finished


@given(st.integers(1, 40), st.integers(0, 20), st.sets(st.integers(1, 59)))
def test_the_search_leaves_only_what_skipped_commits_hide(first_bad, more, broken):
    def suspects(bad, goods):
        between = range(max(goods) + 1, bad + 1)
        return sorted(between, key=lambda it: abs(it - (max(goods) + bad) / 2))

    def judge(commit):
        tried.append(commit)
        return "skipped" if commit in broken else "bad" if commit >= first_bad else "good"

    tried, last = [], first_bad + more
    start = next(it for it in itertools.count(first_bad - 1, -1) if it not in broken)
    end = next(it for it in itertools.count(first_bad) if it not in broken or it == last)
    assert sorted(find_first_bad_commits(suspects, judge, 0, last)) == list(range(start + 1, end + 1))
    assert len(set(tried)) == len(tried) and (broken or len(tried) <= 6)

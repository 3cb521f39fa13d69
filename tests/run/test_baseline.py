"""Storing baselines with `perf --accept`, on the fake device."""

import json

import pytest
from support.fake_device import DOUBLE, FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST

from kernelgate.records.faults import FaultKind

TWO = {MANIFEST: operator_entry() + operator_entry("other", kernel="mine.double:double")}


def stored(project):
    files = (json.loads(path.read_text()) for path in project.root.glob("ci/baselines/*.json"))
    return sorted({case.partition("/")[0] for each in files for case in each["cases"]})


@pytest.mark.parametrize(
    ("source", "code", "cause"),
    [
        (kernel_source("x * 3"), 1, {"fault": FaultKind.WRONG_VALUES}),
        (kernel_source(cost="cost(throttled_by='heat')"), 3, {"reason": "disturbed"}),
    ],
    ids=["wrong", "throttled"],
)
def test_accept_refuses_and_keeps_the_rest(tmp_path, source, code, cause):
    project = FakeDeviceProject(
        tmp_path / "p",
        {"mine/other.py": source.replace("double", "other"), MANIFEST: operator_entry() + operator_entry("other")},
    )
    project.kernelgate("perf", "--accept").assert_outcome(code, **cause)
    assert stored(project) == ["double"]


@pytest.mark.parametrize(("microseconds", "code", "ops"), [(100, 3, []), (50_000, 0, ["double"])])
def test_accept_takes_the_power_cap_only_from_a_call_heavy_enough_to_cause_it(tmp_path, microseconds, code, ops):
    project = FakeDeviceProject(
        tmp_path / "p", {DOUBLE: kernel_source(cost=f"cost({microseconds}, throttled_by='its power cap')")}
    )
    finished = project.kernelgate("perf", "--accept")
    finished.assert_outcome(code, reason="disturbed" if code else None)
    assert (stored(project), "power cap" in finished.stdout) == (ops, True)


def test_accept_keeps_the_card_after_resume(tmp_path):
    stops = f"import pathlib\nSTOP = pathlib.Path({str(tmp_path / 'stop')!r})"
    has_a_result = "len(STOP.with_name('out').joinpath('journal.jsonl').read_text().splitlines()) > 1"
    source = kernel_source(cost=f"if STOP.exists() and {has_a_result}: raise KeyboardInterrupt", before=stops)
    project = FakeDeviceProject(
        tmp_path / "p", {DOUBLE: source, MANIFEST: operator_entry(perf="grid.n = [1, 2]\nmodes = 'forward'")}
    )
    (tmp_path / "stop").touch()
    assert project.kernelgate("perf", "--accept", out=tmp_path / "out").code == 130
    (tmp_path / "stop").unlink()
    assert "Resumed: 1 results" in project.kernelgate("perf", "--accept", "--resume", out=tmp_path / "out").stdout
    [path] = project.root.glob("ci/baselines/*.json")
    baseline = json.loads(path.read_text())
    assert [baseline["sources"][line["source"]]["card"] for line in baseline["cases"].values()] == ["card"] * 2


def test_each_manifest_keeps_its_own_cases(tmp_path):
    project = FakeDeviceProject(
        tmp_path / "p", {"suites/second.toml": operator_entry("other", kernel="mine.double:double")}
    )
    for flags in ([], ["--manifest", "suites/second.toml"], []):
        project.kernelgate("perf", "--accept", *flags)
    assert stored(project) == ["double", "other"]
    for flags in ([], ["--manifest", "suites/second.toml"]):
        assert [it["verdict"] for it in project.kernelgate("perf", *flags).run["results"]] == ["unchanged"]


def test_branches_that_accept_different_operators_merge(tmp_path):
    project = FakeDeviceProject(tmp_path / "p", TWO)
    project.kernelgate("perf", "--accept")
    project.change({DOUBLE: kernel_source(cost="cost(200)")})
    project.commit()
    for op in ("double", "other"):
        project.git("checkout", "-q", "-b", op, "main")
        project.kernelgate("perf", "--accept", "--op", op)
        project.commit()
    project.git("merge", "-q", "double", "-m", "Merge")
    assert [it["verdict"] for it in project.kernelgate("perf").run["results"]] == ["unchanged"] * 2
    project.kernelgate("perf", "--accept")
    assert len(list(project.root.glob("ci/baselines/*"))) == 1


def test_a_damaged_baseline_at_the_base_does_not_stop_its_repair(tmp_path):
    project = FakeDeviceProject(tmp_path / "p", {"ci/baselines/fake.scripted.json": "<<<<<<<"})
    project.commit()
    project.change({"ci/baselines/fake.scripted.json": None, DOUBLE: kernel_source("x * 2")})
    finished = project.gate()
    assert (finished.code, "baseline is not used" in finished.stdout) == (0, True)

"""Dividing a run into shards, and merging them."""

import json
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_device import FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST

from kernelgate.records.case import Callee, Case, Operator
from kernelgate.records.plan import Plan
from kernelgate.run.options import Options
from kernelgate.run.sharding import assign_shard

GRID = operator_entry(correctness="grid.n = [10, 20, 30, 40, 50]", perf="grid.n = [1000, 2000]")


@pytest.fixture
def project(tmp_path):
    return FakeDeviceProject(tmp_path / "project", {MANIFEST: GRID})


def shards(project, *command, count=2):
    return [project.kernelgate(*command, "--shard", f"{number}/{count}") for number in range(1, count + 1)]


def merge(project, *folders):
    done = project.run_verbatim("merge", *folders, "--out", out := project.root.with_name("merged"))
    return done, json.loads((out / "run.json").read_text()) if done.returncode != 2 else None


def verdicts(run):
    return [(result["id"], result["verdict"]) for result in run["results"]]


@given(st.integers(1, 30), st.integers(1, 8))
def test_shards_hold_each_case_once_and_differ_by_at_most_one(total, count):
    operator = Operator("a", Callee("k:f"), "r:f", "i:f")
    cases = [Case(f"a/n:{n}", "correctness", operator, {}) for n in range(total)]
    options = [
        Options(command="correctness", kinds=(), out=None, store=None, shard=(k + 1, count)) for k in range(count)
    ]
    split = [assign_shard(each, cases, {}, Plan("correctness")).places for each in options]
    assert sorted(place for shard in split for place in shard.values()) == list(range(len(cases)))
    assert max(map(len, split)) - min(map(len, split)) <= 1


def test_merged_shards_are_the_run_that_one_job_makes(project):
    project.change({"mine/double.py": kernel_source("x + x + (len(x) == 40)")})
    whole = project.kernelgate("correctness")
    parts = shards(project, "correctness")
    assert [part.code for part in parts] == [0, 1]
    assert verdicts(parts[0].run) == [(f"double/n:{n}", "passed") for n in (10, 30, 50)]
    assert "only shard 1 of 2" in parts[0].stdout

    done, run = merge(project, *(part.out for part in parts))
    assert (done.returncode, verdicts(run), run["reasons"]) == (1, verdicts(whole.run), whole.run["reasons"])
    assert len(ElementTree.parse(project.root.with_name("merged") / "junit.xml").findall(".//failure")) == 1
    assert len(list((project.root / ".kernelgate/history").iterdir())) == 2, "shards are no part of the history"


def test_a_missing_shard_is_undecided_and_an_empty_one_is_no_fault(project):
    parts = shards(project, "perf", count=3)
    assert [(part.code, bool(part.run["results"])) for part in parts] == [(0, True), (0, True), (0, False)]
    assert merge(project, *(part.out for part in parts))[0].returncode == 0
    done, run = merge(project, parts[0].out, parts[2].out, "never-made")
    assert (done.returncode, "no_result" in {gap["cause"] for gap in run["gaps"]}) == (3, True)
    assert "shard 2 of 3 is missing" in run["reasons"][0]
    assert "<error" in (project.root.with_name("merged") / "junit.xml").read_text()


def test_a_run_that_is_stored_between_two_shards_changes_nothing(project):
    project.change(
        {
            "mine/double.py": kernel_source(
                cost="__import__('time').sleep(0.01 * (len(x) == 10) * ('SLOW' in __import__('os').environ))"
            )
        }
    )
    first = project.kernelgate("correctness", "--shard", "2/2")
    project.variables["SLOW"] = "1"
    project.kernelgate("correctness")
    done, run = merge(project, first.out, project.kernelgate("correctness", "--shard", "1/2").out)
    assert (done.returncode, len(run["results"])) == (0, 5)


def test_a_gate_in_shards_reports_a_slowdown_and_a_weakening_once(project):
    project.commit()
    project.change(
        {"mine/double.py": kernel_source(cost="cost(100 + len(x) // 2000 * 50)"), MANIFEST: GRID.replace("10, ", "")}
    )
    whole = project.gate()
    parts = shards(project, "gate", "--base", "main")
    done, run = merge(project, *(part.out for part in parts))
    assert (done.returncode, sorted(verdicts(run))) == (1, sorted(verdicts(whole.run)))
    assert {"regressed", "failed"} <= {verdict for _, verdict in verdicts(run)}


def test_what_is_not_one_runs_shards_is_refused(project):
    first, whole = project.kernelgate("correctness", "--shard", "1/2"), project.kernelgate("correctness")
    again, seeded = (
        project.kernelgate("correctness", *it) for it in (["--shard", "1/2"], ["--shard", "2/2", "--seed", "1"])
    )
    project.change({"mine/double.py": kernel_source("x * 2")})
    edited = project.kernelgate("correctness", "--shard", "2/2")
    project.change({"mine/double.py": kernel_source(), "mine/tiles.json": "{}"})
    other_data = project.kernelgate("correctness", "--shard", "2/2")
    refusals = [(whole, "not a shard"), (again, "both shard 1"), (seeded, "seed"), (edited, "code")]
    for other, words in (*refusals, (other_data, "code")):
        done, _ = merge(project, first.out, other.out)
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    done = project.run_verbatim("merge", first.out, "--out", first.out)
    assert (done.returncode, "would overwrite" in done.stderr) == (2, True), done.stderr
    project.kernelgate("perf", "--accept", "--shard", "1/2").assert_outcome(2, error="--accept")
    for bad in ("0/2", "3/2", "1", "a/b"):
        assert "expected K/N" in project.run_verbatim("correctness", "--shard", bad).stderr

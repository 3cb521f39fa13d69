"""Baselines and runs on disk, of this format and of format 1."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import to_builtins
from support.commands import Finished, run_kernelgate
from support.paths import RECORDED

from kernelgate.errors import UsageError
from kernelgate.records.baseline import Entry, Source
from kernelgate.records.measurement import Measurement, Summary
from kernelgate.records.run import Environment, Scope
from kernelgate.store import history, runs
from kernelgate.store.baselines import BaselineFiles

H100 = Environment("cuda", "NVIDIA H100 80GB HBM3", "cupti")
SUMMARIES = st.lists(st.floats(0, 1e12), min_size=1, max_size=5).map(Summary.of)
ENTRIES = st.builds(
    Entry,
    st.text(),
    st.builds(Source, st.none() | st.text(), st.text(), st.text(), st.dictionaries(st.text(), st.text(), max_size=2)),
    st.fixed_dictionaries({"wall_us": SUMMARIES, "peak_bytes": SUMMARIES}).map(Measurement),
)


def save(root, environment, baseline):
    [path] = BaselineFiles(root, environment).merge(
        baseline, BaselineFiles(root, environment).load().keys() - baseline.keys(), is_whole=True
    )
    return path


@given(baseline=st.dictionaries(st.text(), ENTRIES, max_size=4))
def test_a_baseline_comes_back_as_it_was_saved(tmp_path_factory, baseline):
    root = tmp_path_factory.getbasetemp() / "round-trip"
    save(root, H100, baseline)
    assert BaselineFiles(root, H100).load() == baseline


@pytest.fixture
def saved(tmp_path):
    entry = Entry("a", Source(None, "", "", {}), Measurement({"wall_us": Summary.exactly(7.0)}))
    return save(tmp_path, H100, {"a/forward": entry})


@pytest.mark.parametrize(
    "other", [Environment("cuda", "NVIDIA H200", "cupti"), Environment("cuda", H100.hardware, "cuda-events")]
)
def test_a_baseline_never_serves_other_hardware_or_another_method(tmp_path, saved, other):
    assert BaselineFiles(tmp_path, other).load() == {}
    shutil.copy(saved, BaselineFiles(tmp_path, other).path)
    with pytest.raises(UsageError, match="was measured on NVIDIA H100 80GB HBM3 by cupti"):
        BaselineFiles(tmp_path, other).load()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format": 1', '"format": 99', "has format 99"),
        ("7.0", "-7.0", "not negative"),
        ("7.0", '"fast"', "damaged"),
        ('"source":"', '"source":"x', "no source"),
        ("\n}", "", "damaged"),
    ],
)
def test_a_bad_baseline_is_named(tmp_path, saved, old, new, words):
    saved.write_text(saved.read_text().replace(old, new))
    with pytest.raises(UsageError, match=f"{saved.name}.*{words}"):
        BaselineFiles(tmp_path, H100).load()


def test_files_of_format_1_open_whole(tmp_path):
    """They were written on an H100, and are never to be regenerated."""
    folder = RECORDED / "format-1"
    run = runs.read_run(folder / "run.json")
    runs.write_run(tmp_path / "run.json", run)
    stored, rewritten = (json.loads((each / "run.json").read_text()) for each in (folder, tmp_path))
    for result in rewritten["results"]:
        for record in (result, *result.get("findings", [])):
            if record.get("reason") in ("unstated", "not_affected"):  # format 1 did not say why something was skipped
                del record["reason"]
    added = {"gaps": [], "notes_by_topic": [], "scope": to_builtins(Scope(is_cut_short=True))}
    assert rewritten == stored | added | {"format": 2}
    saved = save(tmp_path, run.environment, BaselineFiles(folder, run.environment).load())
    assert json.loads(saved.read_text()) == json.loads(BaselineFiles(folder, run.environment).path.read_text()) | {
        "manifest": ""
    }


def test_shards_of_format_1_still_merge(tmp_path):
    """The release wrote them, and its own `merge` gave this headline."""
    shards = sorted((RECORDED / "format-1").glob("share-*.json"))
    merged = run_kernelgate("merge", *shards, "--out", tmp_path / "out", "--store", tmp_path / "store")
    assert "correctness: pass (a partial run, with --op double; 2 passed, 1 skipped)" in merged.stdout
    half = run_kernelgate("merge", shards[0], "--out", tmp_path / "out", "--store", tmp_path / "store")
    Finished(half.returncode, half.stdout, half.stderr, tmp_path / "out").assert_outcome(3, gap="no_result")


def test_a_store_of_format_1_is_exported_whole(tmp_path):
    stored = [shutil.copy(path, tmp_path) for path in sorted((RECORDED / "format-1").glob("*.json"))]
    exported = run_kernelgate("export", "--store", tmp_path)
    assert exported.stderr == ""
    assert exported.stdout == run_kernelgate("export", *stored).stdout


@pytest.mark.parametrize(("recorded", "removed"), [({"scope": {}}, 1), ({}, 0)], ids=["unfiltered", "not recorded"])
def test_a_run_of_format_1_removes_a_case_only_if_it_recorded_its_filters(tmp_path, recorded, removed):
    first = json.loads((RECORDED / "format-1/run.json").read_text()) | recorded
    ran = [result for result in first["results"] if result["verdict"] != "skipped"]
    second = first | {"started": "2099-01-01T00:00:00Z", "results": ran[:-1]}
    for name, run in (("first", first), ("second", second)):
        (tmp_path / f"{name}.json").write_text(json.dumps(run))
    cases = history.load(tmp_path, tmp_path).cases
    assert (len(cases), sum(case.is_removed for case in cases)) == (len(ran), removed)


def test_a_damaged_run_of_format_1_is_named(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1, "results": [7]}')
    with pytest.raises(UsageError, match=r"run\.json: is damaged"):
        runs.read_run(tmp_path / "run.json")

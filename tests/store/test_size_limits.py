"""What a store forgets, and what it keeps for good."""

import os

from support.fake_device import FakeDeviceProject

from kernelgate.store import compiled


def write_sparse(path, size, modified):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)
    os.utime(path, (modified, modified))


def test_the_default_history_forgets_only_its_oldest_runs_that_nobody_asked_to_store(tmp_path):
    project = FakeDeviceProject(tmp_path / "project")
    history = project.root / ".kernelgate/history"
    for modified, name in enumerate(["imported.json", "oldest.auto.json", "older.auto.json"]):
        write_sparse(history / name, 200 << 20, modified)
    project.kernelgate("correctness", "--store", str(history)).assert_outcome(0)
    before = {path.name for path in history.iterdir()}
    assert len(before) == 4
    project.kernelgate("correctness").assert_outcome(0)
    assert before - {path.name for path in history.iterdir()} == {"oldest.auto.json"}


def test_the_oldest_compiled_kernels_make_room_and_runs_stay(tmp_path):
    for modified, name in enumerate(["run.json", *(f"compiled-kernels/{key}.zip" for key in "cba")]):
        write_sparse(tmp_path / name, 1 << 30, modified)
    compiled.remove_oldest_kernels(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == ["a.zip", "b.zip", "run.json"]

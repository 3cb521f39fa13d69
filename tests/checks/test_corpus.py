"""`pytest tests/checks/test_corpus.py --seeds 20` is the full run. It uses a GPU if there is one."""

import shutil
from pathlib import Path

import corpus
import torch
from support.projects import SampleProject

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def entries_for(seed):
    """A GPU's time is dear, so after the first seed it gets only what behaves differently there."""
    entries = [entry for entry in corpus.entries() if DEVICE in entry.devices]
    if DEVICE == "cpu" or seed == 0:
        return entries
    modules = ("corpus.concurrency", "corpus.memory", "corpus.sound")
    return [entry for entry in entries if entry.function.__module__ in modules or "tf32" in entry.name]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


def is_caught(entry, results):
    """In every case, unless the fault needs a size that only some have."""
    named = [
        entry.says in result["message"]
        and any((each["check"], each["verdict"]) == (entry.check, "failed") for each in result["findings"])
        for result in results
    ]
    return any(named) if "min =" in entry.grid else all(named) and named


def test_every_fault_is_named_and_no_sound_kernel_is_flagged(tmp_path, seed):
    entries = entries_for(seed)
    project = SampleProject(tmp_path, "".join(entry.manifest() for entry in entries))
    shutil.copytree(Path(corpus.__file__).parent, tmp_path / "corpus")
    workers = ["--workers", "0"] if seed else []  # once through Ray is enough
    finished = project.kernelgate("correctness", *workers, "--seed", str(seed), device=DEVICE)

    problems = [
        f"false alarm in {result['id']}: {result['message']}"
        for entry in entries
        for result in finished.results(f"{entry.name}-sound")
        if result["verdict"] != "passed"
    ]
    for entry in entries:
        results = finished.results(f"{entry.name}-faulty")
        if entry.check and not is_caught(entry, results):
            problems.append(f"missed or misnamed {entry.name}: {[result['message'] for result in results]}")
    assert not problems, "\n".join(problems)
    failed_count = sum(each["verdict"] == "failed" for each in finished.run["results"])
    assert [each for each in finished.run["reasons"] if "safe size" not in each] == [f"{failed_count} cases failed"]

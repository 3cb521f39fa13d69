import json
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import COMMAND, environment
from support.projects import SampleProject, sample_entry

from kernelgate.execution.schedule import SchedulingHint, WorkQueue
from kernelgate.records.tree import Tree
from kernelgate.run.sources import source_files

MISHAPS = """
import os, pathlib, shutil, signal, time
import torch
from doubling import *

OUTSIDE = pathlib.Path({outside!r})

def is_first(name):
    first = not (OUTSIDE / name).exists()
    (OUTSIDE / name).touch()
    return first

def kills_itself_once(x):
    if is_first("self"):
        os.kill(os.getpid(), signal.SIGKILL)
    return 2 * x

def is_killed_once(x):
    if is_first("other"):
        os.system(f"kill -9 {{os.getpid()}}")
    return 2 * x

def is_always_killed(x):
    os.system(f"kill -9 {{os.getpid()}}")

def is_short_of_memory_once(x):
    if is_first("memory"):
        raise torch.OutOfMemoryError("CUDA out of memory")
    return 2 * x

def compiling(seconds):
    return torch.compile(lambda x: 2 * x, backend=lambda graph, _: time.sleep(seconds) or graph)

compiles_slowly, compiles_for_ever = compiling(5), compiling(1000)

def runs_nvcc(x):
    if is_first("built"):
        shutil.copy(shutil.which("sleep"), OUTSIDE / "nvcc")
        os.system(f"{{OUTSIDE / 'nvcc'}} 5")
    return 2 * x

def counted(n, device):
    with open(OUTSIDE / "made", "a") as log:
        print(n, file=log)
    if (OUTSIDE / "made").read_text().split().count("3") == 2 and is_first("stall"):
        time.sleep(100)
    return inputs(n=n, device=device)
"""


def with_mishaps(tmp_path, manifest):
    project = SampleProject(tmp_path / "project", manifest)
    project.write("mishaps.py", MISHAPS.format(outside=str(tmp_path)))
    return project


def test_only_faults_from_outside_are_retried_and_compiling_has_its_own_limit(tmp_path):
    names = [
        "kills_itself_once",
        "is_killed_once",
        "is_always_killed",
        "compiles_slowly",
        "compiles_for_ever",
        "is_short_of_memory_once",
        "runs_nvcc",
    ]
    project = with_mishaps(tmp_path, "".join(sample_entry(name, name, module="mishaps") for name in names))
    finished = project.kernelgate("correctness", "--quick", "--timeout", "4", "--compile-timeout", "14")
    verdicts = [finished.result(name)["verdict"] for name in names]
    assert verdicts == ["failed", "passed", "failed", "passed", "failed", "passed", "passed"], finished
    assert "still compiling after 14 s" in finished.result("compiles_for_ever")["message"]


def test_after_sigkill_resume_runs_only_what_is_missing_and_only_on_the_same_code(tmp_path):
    grid = 'grid.n = [1, 2, 3, 4]\nmodes = ["forward"]'
    project = with_mishaps(tmp_path, sample_entry("a", "double", inputs="counted", module="mishaps", perf=grid))
    arguments = ("perf", "--accept", "--device", "cpu", "--workers", "0")
    with subprocess.Popen([*COMMAND, *arguments], cwd=project.root, env=environment()) as command:
        while not (tmp_path / "stall").exists() and command.poll() is None:
            time.sleep(0.05)
        assert "still going" in project.run_verbatim(*arguments, "--resume").stderr
        command.kill()
    journal = project.root / ".kernelgate/perf/journal.jsonl"
    journal.write_bytes(journal.read_bytes() + b'{"versions": {"tor')

    assert (
        "the options have changed since the run began: seed"
        in project.run_verbatim(*arguments, "--resume", "--seed", "1").stderr
    )
    project.write("new.py", "")
    refused = project.run_verbatim(*arguments, "--resume")
    assert (refused.returncode, refused.stderr.split(": ")[-1]) == (2, "new.py\n")
    (project.root / "new.py").unlink()

    assert project.run_verbatim(*arguments, "--resume").returncode == 0
    assert (tmp_path / "made").read_text().split() == [
        *"1234",
        *"123",
        *"34",
        *"34",
    ]  # each is verified, and then timed
    run = json.loads(journal.with_name("run.json").read_text())
    assert [result["params"]["n"] for result in run["results"]] == [1, 2, 3, 4]
    assert len(json.loads((project.root / "ci/baselines/cpu.host-clock.json").read_text())["cases"]) == 4
    assert "holds no unfinished run" in project.run_verbatim(*arguments, "--resume").stderr


@pytest.mark.parametrize("in_git", [False, True])
def test_what_counts_as_the_projects_source(tmp_path, in_git):
    project = SampleProject(tmp_path / "project", "")
    kept = ["pkg/secrets.py", "pkg/données é.bin", "../library/helper.py"]
    left = [
        ".env.local",
        "deploy.pem",
        "secrets.yaml",
        ".ssh/config",
        "e/pyvenv.cfg",
        "e/a.py",
        "out/run.json",
        "../x.py",
    ]
    for name in kept + left:
        project.write(name, "")
    if in_git:
        project.commit()
    files = source_files(Tree(str(project.root), ("../library", ".")))
    assert {(project.root / name).resolve() for name in kept + left} & set(files) == {
        (project.root / name).resolve() for name in kept
    }


def test_the_longest_go_first_and_a_group_stays_on_its_node_until_another_would_idle():
    hints = [
        SchedulingHint("a", 1),
        SchedulingHint("b", 9),
        SchedulingHint("a", 5),
        SchedulingHint("b", 7),
        SchedulingHint("b", 6),
        SchedulingHint("c", None),
    ]
    schedule = WorkQueue(hints, slots=2, homes={})
    assert [schedule.take(node) for node in "xyxxxyy"] == [5, 1, 2, 0, 3, 4, None]


def test_of_cases_that_never_ran_those_with_the_most_new_parameters_go_first():
    traits = [("a", "xy"), ("a", "xz"), ("a", "zy"), ("b", "z"), ("a", "uvw")]
    schedule = WorkQueue(
        [SchedulingHint("a", 99), *(SchedulingHint(group, None, frozenset(it)) for group, it in traits)], 6, homes={}
    )
    assert [schedule.take("x") for _ in range(6)] == [5, 1, 2, 4, 3, 0]


def test_cases_with_nothing_new_run_between_those_that_compile_and_fill_the_last_round():
    schedule = WorkQueue([SchedulingHint("a", None, frozenset(it)) for it in "uvwxyz" + "u" * 6], 2, homes={})
    assert "".join("cr"[schedule.take("x") >= 6] for _ in range(12)) == "cc" + "cr" * 4 + "rr"


@given(
    st.lists(
        st.builds(SchedulingHint, st.sampled_from("abc"), st.none() | st.floats(0, 9), st.frozensets(st.booleans()))
    ),
    st.dictionaries(st.sampled_from("abc"), st.sampled_from("xyz")),
    st.randoms(),
)
def test_a_schedule_hands_out_every_item_once(hints, homes, rng):
    schedule = WorkQueue(hints, rng.randint(1, 5), homes)
    assert sorted(iter(lambda: schedule.take(rng.choice("xy")), None)) == list(range(len(hints)))


def test_a_full_disk_leaves_the_old_file_and_a_whole_journal(tmp_path):
    program = """
import resource, signal, sys
from pathlib import Path
from kernelgate.errors import InfrastructureError
from kernelgate.records.result import Result
from kernelgate.store import files
from kernelgate.store.journal import JournalHeader, Journal, JournalLine

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
files.write(Path("kept"), b"old")
journal = Journal(Path("journal"), JournalHeader({}, {}), resume=False)
journal.add(JournalLine({}, Result("a", "perf", "a", {}, "cpu", "new", "")))
writes = [lambda: files.write(Path("kept"), b"x" * 2000), lambda: journal.add(JournalLine({"x": "x" * 2000}, None))]
for write in writes:
    try:
        write()
    except InfrastructureError as error:
        print(error)
"""
    done = subprocess.run(
        [sys.executable, "-Bc", program], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.stdout.count("cannot be written") == 2, done
    assert {path.name for path in tmp_path.iterdir()} == {"kept", "journal"}
    assert (tmp_path / "kept").read_text() == "old"
    assert len([json.loads(line) for line in (tmp_path / "journal").read_text().splitlines()]) == 2

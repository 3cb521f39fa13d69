"""Tests that need several GPUs, on a node with logical ones."""

import psutil
import pytest
from support.fake_device import FakeDeviceProject, operator_entry
from support.projects import MANIFEST, SampleProject

from benchmarks.cluster.loopback import loopback_cluster

RANK = """
import os, sys, time

def wait_for_the_other_rank():
    time.sleep(600)

def go_astray():
    time.sleep(600)

open(sys.argv[2], "a").write(f"{os.getpid()} ")
[wait_for_the_other_rank, go_astray][int(sys.argv[1])]()
"""
TESTS = """
import os, pathlib, subprocess, sys, time

OUTSIDE = pathlib.Path({outside!r})

def test_has_two_gpus_while_another_test_runs_on_the_third():
    assert len(set(os.environ["CUDA_VISIBLE_DEVICES"].split(","))) == 2
    calls = OUTSIDE / "calls"
    calls.write_text("")
    while not calls.read_text():
        time.sleep(0.05)

def test_hangs():
    # As torchrun does, each rank gets a session of its own. Their output is captured too.
    command = [sys.executable, "rank.py"]
    options = dict(start_new_session=True, stderr=subprocess.DEVNULL)
    for rank in [subprocess.Popen([*command, rank, OUTSIDE / "pids"], **options) for rank in "01"]:
        rank.wait()
"""
OTHER_TESTS = """
import pathlib, pytest, time

@pytest.mark.parametrize("number", range(60))
def test_on_one_gpu(number):
    pathlib.Path({outside!r}, "calls").write_text("a test has begun")
    time.sleep(0 if pathlib.Path({outside!r}, "pids").exists() else 1)
"""


@pytest.fixture(scope="module")
def cluster():
    with loopback_cluster() as running:
        running.add("H100", gpus=3, cpus=3)
        yield running


def test_two_ranks_get_two_gpus_and_a_hang_ends_them_all_with_their_stacks(cluster, tmp_path):
    entries = [
        f'{{ path = "test_{name}.py", adopt = true, gpus = {gpus} }}' for name, gpus in zip("abc", "214", strict=True)
    ]
    project = SampleProject(tmp_path / "project", f"tests = [{', '.join(entries)}]")
    project.write("rank.py", RANK)
    project.write("test_a.py", TESTS.format(outside=str(tmp_path)))
    project.write("test_b.py", OTHER_TESTS.format(outside=str(tmp_path)))
    project.write("test_c.py", "def test_never_runs(): assert False")
    finished = project.kernelgate("correctness", "--gpu", "H100", "--timeout", "6", **cluster.variables)

    ranks, others, many = finished.results("pytest")
    assert others["verdict"] == "passed"
    assert (finished.code, many["reason"], ranks["reason"]) == (1, "too_few_gpus", "timed_out"), finished
    assert [finding["verdict"] for finding in ranks["findings"]] == ["passed", "failed"]
    assert all(f"in {function}\n" in ranks["message"] for function in ("wait_for_the_other_rank", "go_astray"))
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_run_of_one_worker_still_leases_as_many_gpus_as_a_test_needs(cluster, tmp_path):
    project = SampleProject(tmp_path, 'tests = [{ path = "test_ranks.py", adopt = true, gpus = 3 }]')
    project.write("test_ranks.py", "import os\ndef test_it(): assert len(os.environ['CUDA_VISIBLE_DEVICES']) == 5")
    finished = project.kernelgate("correctness", "--gpu", "H100", "--workers", "1", **cluster.variables)
    assert finished.result("pytest")["verdict"] == "passed", finished


def test_a_gate_without_so_many_gpus_is_undecided_if_the_change_reaches_the_test(tmp_path):
    manifest = 'tests = [{ path = "test_ranks.py", gpus = 2 }]\n' + operator_entry(perf=None)
    files = {MANIFEST: manifest, "test_ranks.py": "from mine import summing\ndef test_it(): assert summing.RANKS"}
    project = FakeDeviceProject(tmp_path / "project", files | {"mine/summing.py": "RANKS = 2"})
    project.commit()
    project.edit("mine/double.py", "x + x", "2 * x")
    project.gate().assert_outcome(0)
    project.write("mine/summing.py", "RANKS = 0")
    project.gate().assert_outcome(3, reason="too_few_gpus")
    project.gate("--partial").assert_outcome(0, reason="too_few_gpus")

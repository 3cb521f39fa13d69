"""A project's own pytest files, run as cases."""

import json
import subprocess
import sys

import pytest
from support.commands import environment
from support.projects import SampleProject

FILES = {
    "gpu tests/conftest.py": "import pytest\n@pytest.fixture\ndef n(): return 100",
    "gpu tests/test_fine.py": """
        import torch, doubling
        from kernelgate.testing import assert_matches, gpu_benchmark

        def test_right(n): assert_matches(doubling.sound, doubling.double, torch.randn(n))
        def test_bessel(n): assert_matches(doubling.needs_libdevice, doubling.double, torch.randn(n))
        def test_time(gpu_benchmark): assert gpu_benchmark(doubling.sound, torch.ones(3)).sum() == 6
    """,
    "gpu tests/test_wrong.py": "def test_good(): assert 1\ndef test_bad(n): assert n == 99",
    "gpu tests/test_crash.py": "import ctypes\ndef test_crashes(): ctypes.string_at(0)",
    "gpu tests/test_broken.py": "import not_installed",
}


@pytest.fixture
def project(tmp_path):
    project = SampleProject(tmp_path, 'tests = "gpu tests"')
    for name, text in FILES.items():
        project.write(name, text)
    return project


def test_a_projects_own_files_run_on_the_workers(project):
    finished = project.kernelgate("correctness")
    results = {it["id"].removeprefix("pytest/gpu tests/test_"): it for it in finished.run["results"]}
    verdicts = {name: result["verdict"] for name, result in results.items()}
    assert verdicts == {"broken.py": "error", "crash.py": "failed", "fine.py": "passed", "wrong.py": "failed"}
    assert "test_crash.py::test_crashes" in results["crash.py"]["message"]
    assert "assert 100 == 99" in results["wrong.py"]["message"]
    assert [finding["verdict"] for finding in results["fine.py"]["findings"]] == ["passed", "skipped", "passed"]


def test_a_gate_runs_only_the_files_that_the_change_reaches_and_that_suit_the_device(tmp_path):
    project = SampleProject(tmp_path, 'tests = ["checks", { path = "checks/test_gpu.py", devices = ["cuda"] }]')
    project.write("sums.py", "def add(a, b): return a + b\ndef subtract(a, b): return a - b\n")
    project.write("checks/test_add.py", "from sums import add\ndef test_it(): assert add(1, 2) == 3")
    project.write("checks/test_subtract.py", "from sums import subtract\ndef test_it(): assert subtract(1, 2) == -1")
    project.write("checks/test_hidden.py", "import sums\ndef test_it(): assert getattr(sums, 'a' + 'dd')(1, 2) == 3")
    project.write("checks/test_gpu.py", "from sums import add\ndef test_it(): assert add(1, 2) == 3")
    project.commit()
    project.edit("sums.py", "a + b", "a * b")
    results = project.kernelgate("gate", "--base", "main").run["results"]
    assert {it["id"].removeprefix("pytest/checks/test_"): (it["verdict"], it.get("reason")) for it in results} == {
        "add.py": ("failed", None),
        "hidden.py": ("failed", None),
        "subtract.py": ("skipped", "not_affected"),
        "gpu.py": ("skipped", "cannot_run_here"),
    }


def test_the_fixture_feeds_pytest_benchmark_and_leaves_out_the_interpreter(project):
    command = [sys.executable, "-m", "pytest", "gpu tests/test_fine.py", "--benchmark-json", "times.json"]
    subprocess.run(
        command, cwd=project.root, env=environment(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES=""), check=True
    )
    [timed] = json.loads((project.root / "times.json").read_text())["benchmarks"]
    assert timed["stats"]["median"] * 1e6 == pytest.approx(timed["extra_info"]["metrics"]["wall_us"]["p50"], abs=0.01)

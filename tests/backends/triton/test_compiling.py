"""Triton's real compiler, for an H100 that is not there. The kernels are compiled and never launched."""

import os
import subprocess
import sys
from collections import Counter

import pytest
from support.commands import environment
from support.fake_device import COST_IMPORT, FakeDeviceProject, operator_entry
from support.projects import MANIFEST, SampleProject, sample_entry

TUNED = f"""{COST_IMPORT}
import os, triton, triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend
from kernelgate.backends.triton import gpu_queries

gpu_queries.set_compile_target(90)
make_cubin = CUDABackend.make_cubin

def note(*words):
    with open(os.environ["NOTES"], "a") as file:
        print(*words, os.getpid(), file=file)

def noted(backend, ptx, metadata, *args):
    note("compiled", metadata["hash"])
    return make_cubin(backend, ptx, metadata, *args)

def bench(call, quantiles):
    call()
    note("ranked", 0)
    return [1.0] * 3

CUDABackend.make_cubin = noted
configs = [triton.Config({{"BLOCK": 16 << n}}) for n in range(6)]

@triton.autotune(configs, key=[], do_bench=bench)
@triton.jit
def _double(x_ptr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 16)
    tl.store(x_ptr + tl.arange(0, BLOCK), 2.0)

def double(x):
    cost()
    _double.run(x.new_empty(16), grid=(1,), warmup=True)
    return x + x
"""
SOUND_CONFIGS = 5


@pytest.fixture
def project(tmp_path):
    project = FakeDeviceProject(
        tmp_path / "project", {"mine/double.py": TUNED, MANIFEST: operator_entry()}, compiles=True
    )
    project.variables |= {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "NOTES": str(tmp_path / "notes")}
    return project


def noted(project, what):
    """The keys, each with the process that it was noted in."""
    path = project.root.with_name("notes")
    return [line.split()[1:] for line in path.read_text().splitlines() if line.startswith(what)]


def sound_compilations(project):
    return Counter(key for key, _ in noted(project, "compiled"))


@pytest.mark.parametrize(("command", "is_ranked"), [("correctness", False), ("perf", True)])
def test_configs_are_compiled_side_by_side_and_each_once(project, command, is_ranked):
    finished = project.kernelgate(command)
    assert finished.code == 0, finished
    assert list(sound_compilations(project).values()) == [1] * SOUND_CONFIGS
    assert len({process for _, process in noted(project, "compiled")}) > 1 or len(os.sched_getaffinity(0)) == 1
    assert bool(noted(project, "ranked")) == is_ranked


def test_without_the_autotune_check_the_config_that_tuning_picks_is_checked(project):
    assert project.kernelgate("correctness", "--quick").code == 0
    assert noted(project, "ranked")


def test_another_machine_takes_compiled_kernels_from_the_store(project, tmp_path):
    store = ("--store", str(tmp_path / "store"))
    assert project.kernelgate("correctness", *store).code == 0
    archives = sorted((tmp_path / "store/compiled-kernels").iterdir())
    assert len(archives) == SOUND_CONFIGS
    archives[0].write_bytes(b"damaged")

    project.variables["TRITON_CACHE_DIR"] = str(tmp_path / "another")
    assert project.kernelgate("correctness", *store).code == 0
    assert sorted(sound_compilations(project).values()) == [1, 1, 1, 1, 2]
    assert project.run_verbatim("history", "double/n:100", *store).returncode == 0

    # Triton's own cache holds absolute paths, so one that was moved is of no use.
    project.variables["TRITON_CACHE_DIR"] = str((tmp_path / "another").rename(tmp_path / "moved"))
    assert project.kernelgate("correctness", *store).code == 0
    assert sum(sound_compilations(project).values()) <= SOUND_CONFIGS + 2  # the damaged one may be compiled again


def test_a_store_that_workers_cannot_write_to_costs_only_a_note(project, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/compiled-kernels").touch()
    finished = project.kernelgate("correctness", "--store", str(tmp_path / "store"))
    assert finished.code == 0
    assert "Compiled kernels were not shared" in str(finished.run["notes"])


TILED = """
import os, torch, triton, triton.language as tl

def note(arguments):
    with open(os.environ["NOTES"], "a") as file:
        print(arguments["n"], file=file)

@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64}, pre_hook=note)], key=[])
@triton.jit
def _double(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, at < n), at < n)

def double(x):
    y = torch.empty_like(x)
    _double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
    return y

def reference(x): return 2 * x
def inputs(n, device): return {"x": torch.randn(n, device=device)}
"""


def test_every_config_is_run_in_every_case(tmp_path):
    sizes = {"correctness": "grid.n = [201, 203, 256, 3]"}
    project = SampleProject(
        tmp_path / "project", sample_entry("a", "double", reference="reference", module="tiled", **sizes)
    )
    project.write("tiled.py", TILED)
    notes = tmp_path / "notes"
    finished = project.kernelgate("correctness", "--check", "autotune", "--workers", "0", NOTES=str(notes))
    assert finished.code == 0, finished
    assert notes.read_text().split() == ["201", "203", "256", "3"]


REFUSED = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from kernelgate.backends.triton.mutants import is_rejected_by_triton

@triton.jit
def for_the_front_end(p):
    tl.static_assert(False)

@triton.jit
def for_the_verifier(p):
    at = tl.arange(0, 16)
    tl.store(p + at, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [at], tl.int32, True, 32))

@triton.jit
def for_ptxas(p):
    tl.store(p, tl.inline_asm_elementwise("no_such $0;", "=r", [], tl.int32, True, 1))

@triton.jit
def sound(p):
    tl.store(p, 1)

answers = []
for kernel in (for_the_front_end, for_the_verifier, for_ptxas, sound):
    try:
        triton.compile(ASTSource(kernel, {"p": "*i32"}), GPUTarget("cuda", 90, 32))
        raise RuntimeError("an illegal memory access was encountered")
    except Exception as error:
        answers.append(is_rejected_by_triton(error))
print(*answers)
"""


def test_a_mutant_is_invalid_whichever_stage_of_the_compiler_refuses_it(tmp_path):
    (script := tmp_path / "refused.py").write_text(REFUSED)
    output = subprocess.check_output([sys.executable, script], env=environment(), text=True)
    assert output.splitlines()[-1] == "True True True False"

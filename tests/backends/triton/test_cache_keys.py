"""A compiled kernel is reused only if all that it was compiled from is the same. Nothing here is launched."""

import json
import subprocess
import sys

import pytest
from support.commands import environment
from support.fake_device import COST_IMPORT, FakeDeviceProject, operator_entry
from support.projects import MANIFEST

from kernelgate.records.faults import FaultKind

CONSTANTS = """
import enum, collections, triton, triton.language as tl
from triton.language.extra import libdevice

N = {n}
SCALE = tl.constexpr(N)
PAIR = tl.constexpr((1, N))
TILE = collections.namedtuple("Tile", "rows")(SCALE)
DTYPE = [tl.float16, tl.float64][N - 2]
builtin = [tl.exp, tl.log][N - 2]
external = [libdevice.tanh, libdevice.erf][N - 2]

class Settings:
    class Inner:
        scale = SCALE

class Mode(enum.Enum):
    CHOSEN = N

@triton.jit
def helper(x):
    return x.to(DTYPE).to(tl.float32)

@triton.jit
def with_default(x, by: tl.constexpr = SCALE):
    return x * by

@triton.constexpr_function
def looked_up():
    import os
    return int(os.environ["CHOICE"])
"""
EXPRESSIONS = {
    "module": "x * consts.SCALE",
    "nested_class": "x * consts.Settings.Inner.scale",
    "enum": "x * consts.Mode.CHOSEN.value",
    "tuple": "x * consts.PAIR[1]",
    "namedtuple": "x * consts.TILE.rows",
    "getattr": "x * getattr(consts, 'SCALE')",
    "dtype": "x.to(DTYPE)",
    "builtin": "builtin(x)",
    "libdevice": "external(x)",
    "helper": "consts.helper(x)",
    "default": "consts.with_default(x)",
    "constexpr_function": "x * consts.looked_up()",
    "argument": "FUNCTION(x)",
    "closure": "x.to(enclosed)",
    "unaffected": "x + 1",
}
KERNEL = """
    @triton.jit
    def of_{name}(p, FUNCTION: tl.constexpr):
        x = tl.load(p)
        tl.store(p, {expression})
    yield of_{name}
"""
KERNELS = """
import triton, triton.language as tl, consts
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from consts import DTYPE, builtin, external

def kernels(enclosed=DTYPE):
    @gluon.jit
    def of_gluon(p, FUNCTION: gl.constexpr):
        gl.store(p, gl.load(p) * consts.SCALE)
    yield of_gluon
""" + "".join(KERNEL.format(name=name, expression=expression) for name, expression in EXPRESSIONS.items())
PROGRAM = """
import json, sys, types, triton
from triton.backends.compiler import GPUTarget
from kernelgate.backends.triton import specialisations
import consts, kernels

driver = types.SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)
triton.runtime.driver.set_active(driver)
specialisations.compile_each_once(None)
keys = {}
for kernel in kernels.kernels():
    with specialisations.collecting_compile_jobs(found := []):
        kernel.warmup(triton.MockTensor(triton.language.float32), consts.helper, grid=(1,))
    keys[kernel.__name__.removeprefix("of_")] = found[0].key
print(json.dumps(keys))
"""


def keys_in(folder, n, **variables):
    folder.mkdir()
    for name, text in {"consts": CONSTANTS.format(n=n), "kernels": KERNELS, "program": PROGRAM}.items():
        (folder / f"{name}.py").write_text(text)
    variables = environment(CHOICE=str(n), TRITON_CACHE_DIR=str(folder / "cache"), **variables)
    return json.loads(subprocess.check_output([sys.executable, folder / "program.py"], env=variables))


def test_a_key_changes_with_all_that_the_kernel_reads_and_not_with_the_checkout(tmp_path):
    base = keys_in(tmp_path / "base", 2, PYTHONHASHSEED="1")
    assert keys_in(tmp_path / "copy", 2, PYTHONHASHSEED="2") == base
    changed = keys_in(tmp_path / "changed", 3)
    assert [name for name in base if changed[name] == base[name]] == ["unaffected"]


SCALING = f"""{COST_IMPORT}
import os, re, torch, triton, triton.language as tl
from kernelgate.backends.triton import gpu_queries
from mine import consts

gpu_queries.set_compile_target(90)

def bench(call, quantiles):
    call()
    with open(os.environ["NOTES"], "a") as notes:
        notes.write("timed\\n")
    return [1.0] * 3

@triton.autotune([triton.Config({{}}, num_warps=n) for n in (1, 2)], key=["n"], do_bench=bench, cache_results=True)
@triton.jit
def _scale(p, n):
    tl.store(p, tl.load(p) * consts.SCALE)

def double(x):
    "Multiplies by what the compiled kernel would."
    cost()
    compiled = _scale.run(x.new_empty(16, dtype=torch.int32), 5, grid=(1,), warmup=True)
    return x * int(re.search(r"arith.constant (\\d+)", compiled.asm["ttir"])[1])
"""


def constant(value):
    return {"mine/consts.py": f"import triton.language as tl\nSCALE = tl.constexpr({value})\n"}


@pytest.fixture
def project(tmp_path):
    files = {"mine/double.py": SCALING, MANIFEST: operator_entry(), **constant(2)}
    project = FakeDeviceProject(tmp_path / "project", files, compiles=True)
    project.variables |= {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "NOTES": str(tmp_path / "notes")}
    return project


def test_a_wrong_constant_is_found_with_a_warm_cache_and_store(project, tmp_path):
    arguments = ("correctness", "--quick", "--store", str(tmp_path / "store"))
    assert project.kernelgate(*arguments).code == 0
    project.change(constant(3))
    project.kernelgate(*arguments).assert_outcome(1, fault=FaultKind.WRONG_VALUES)
    assert (tmp_path / "notes").read_text().count("timed") == 4  # each run timed both configs
    assert len(list((tmp_path / "store/compiled-kernels").iterdir())) == 4


def test_an_unknown_triton_shares_nothing(project, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import triton\ntriton.__version__ = '9.0.0'\n")
    project.variables["PYTHONPATH"] = f"{tmp_path / 'site'}:{environment()['PYTHONPATH']}"
    finished = project.kernelgate("correctness", "--quick", "--store", str(tmp_path / "store"))
    assert "no compiled kernel is kept or shared" in str(finished.run["notes"])
    assert finished.result("double")["verdict"] == "passed"
    assert not (tmp_path / "triton").exists()
    assert not (tmp_path / "store/compiled-kernels").exists()


def test_a_tuning_choice_is_not_pinned_on_a_kernel_that_reads_another_constant(project):
    def pins():
        return project.kernelgate("perf").result("double")["measurement"]["tuned"].keys()

    before = pins()
    project.change(constant(3))
    assert len(before) == 1
    assert pins().isdisjoint(before)

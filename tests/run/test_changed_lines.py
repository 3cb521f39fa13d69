"""Which lines a change owes, and that a gate sees whether a case ran them."""

import ast
import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import environment
from support.paths import REPOSITORY, SAMPLES
from support.projects import SampleProject, sample_entry

from kernelgate.run.changed_lines import find_changed_lines

SOURCE = (SAMPLES / "branches.py").read_text()
CLIPPING = "x = tl.minimum(_shifted(x), 6.0)"
STORING = "tl.store(y_ptr + at, x.to(kind) * 2, mask=at < n)"


def owed(folder, after, before=SOURCE, path="k.py"):
    for side, name, text in (("old", "k.py", before), ("new", path, after)):
        (folder / side).mkdir(exist_ok=True)
        (folder / side / name).write_text(text)
    return [line.text for line in find_changed_lines(folder / "old", folder / "new", {"k.py", path}, wrappers={})]


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("6.0", "7.0", [CLIPPING.replace("6.0", "7.0")]),
        ("x + 1\n", "x + 2\n", ["return x + 2"]),
        ("if CLIP:", "if not CLIP:", ["if not CLIP:"]),
        ("    tl.store", "        tl.store", [STORING]),
        (CLIPPING, f"{CLIPPING}\n        x = -x", ["x = -x"]),
        ("n, CLIP", "n: tl.constexpr, CLIP", ["at = tl.program_id(0) * 128 + tl.arange(0, 128)"]),
        ("    else:\n        kind: tl.constexpr = tl.float32\n", "", ["if WIDE:"]),
        (f"    if CLIP:\n        {CLIPPING}\n", "", [STORING]),
        # None of these owes anything.
        (CLIPPING, f"# Clip\n        {CLIPPING}", []),
        ("6.0)", "\n            6.00,\n        )", []),
        ("    return x + 1", '    """Add one."""\n    return x + 1', []),
        ("    if CLIP:", "    if n < 0:\n        tl.device_assert(False)\n    if CLIP:", []),
        ("_shifted", "_plus_one", []),
        ("kind", "dtype", []),
        ("CLIP", "IS_CLIPPED", []),
        ("len(x), clip", "x.numel(), clip", []),
    ],
)
def test_an_edit_owes(tmp_path, old, new, lines):
    assert old in SOURCE
    assert owed(tmp_path, SOURCE.replace(old, new)) == lines


def test_a_moved_kernel_owes_nothing_and_a_copy_owes_all(tmp_path):
    assert owed(tmp_path, SOURCE, path="moved.py") == []
    assert owed(tmp_path, SOURCE + "\n@triton.jit\ndef _copy(x):\n    return x + 1") == ["return x + 1"]


@pytest.mark.parametrize(
    ("text", "is_kernel"),
    [
        ("from triton import jit as kernel\n@kernel\ndef f(x): return x", True),
        ("from mine.utils import triton\n@triton.autotune([], [])\n@triton.jit(debug=True)\ndef f(x): return x", True),
        ("from triton.experimental import gluon\n@gluon.jit\ndef f(x): return x", True),
        ("import triton\ndef f(x): return x\nkernel = triton.jit(f)", True),
        ("import triton\ndef make():\n    @triton.jit\n    def f(x): return x", True),
        ("import jax, triton\n@jax.jit\ndef f(x): return x", False),
        ("from numba import njit\n@njit\ndef f(x): return x", False),
    ],
)
def test_a_kernel_is_what_tritons_jit_is_applied_to(tmp_path, text, is_kernel):
    assert bool(owed(tmp_path, text, before="")) == is_kernel


@given(st.data())
def test_a_changed_constant_is_owed_whatever_else_is_reformatted(tmp_path_factory, data):
    tree = ast.parse(SOURCE)
    kernels = [node for node in tree.body if getattr(node, "decorator_list", None)]
    numbers = [node for kernel in kernels for node in ast.walk(kernel) if isinstance(node, ast.Constant)]
    data.draw(st.sampled_from(numbers)).value = 4242
    [line] = owed(tmp_path_factory.getbasetemp(), "\n" * data.draw(st.integers(0, 3)) + ast.unparse(tree))
    assert "4242" in line


def entry(name, grid="n = 100"):
    return sample_entry(name, "scale", reference="reference", module=name, correctness=f"grid = {{ {grid} }}")


# An operator for each change: what is replaced by what.
CHANGES = {
    "reached": ("x.to(kind) * 2", "x.to(kind) + x"),
    "branch": ("6.0", "7.0"),
    "helper": ("x + 1\n", "x + 2\n"),
    "one_line": (f"if CLIP:\n        {CLIPPING}", "if CLIP: x = -x"),
    "new_case": ("tl.minimum(_shifted(x), 6.0)", "tl.minimum(6.0, _shifted(x))"),
    "unguarded": ("6.0", "7.0"),
    "accepted": ("6.0", "7.0"),
    "grid": (
        "    _scale[(triton.cdiv(len(x), 128),)]",
        "    def grid(meta):\n        return (triton.cdiv(meta['n'], 128),)\n    _scale[grid]",
    ),
    "fell_back": ("    y = torch", "    if len(x) > 50:\n        return x * 2\n    y = torch"),
    "rejected": ("    x = tl.load", "    n = n.to(tl.int64)\n    x = tl.load"),
}


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    grids = {"fell_back": "n = [40, 100]", "rejected": "n = [1, 100]"}
    manifest = "".join(entry(name, grids.get(name, "n = 100")) for name in CHANGES)
    manifest += '[[unguarded]]\npaths = ["unguarded.py"]\nreason = "For another vendor"\n'
    project = SampleProject(tmp_path_factory.mktemp("lines"), manifest)
    for name in CHANGES:
        project.write(f"{name}.py", SOURCE)
    project.commit()
    for name, (old, new) in CHANGES.items():
        project.edit(f"{name}.py", old, new)
    more = (
        '[[ops.new_case.correctness]]\ngrid = { n = 100, clip = true }\n[[accept]]\npaths = "accepted.py"\nreason = "R"'
    )
    project.write("suites/manifest.toml", manifest + more)
    return project.kernelgate("gate", "--base", "main", "--workers", "0", "--target", "sm_90")


def test_a_gate_shows_the_changed_lines_that_no_case_ran(gated):
    gaps = {gap["cause"]: gap.get("detail") for gap in gated.run["gaps"]}
    lines = [line for line in gaps["kernel_not_run"].splitlines() if line.partition(":")[0].endswith(".py")]
    assert lines == [
        "branch.py:22: x = tl.minimum(_shifted(x), 7.0)",
        "helper.py:10: return x + 2",
        "one_line.py:21: if CLIP: x = -x",
    ]
    assert all(way in gaps["kernel_not_run"] for way in ("Add a case", "[[unguarded]]", "[[accept]]", "--partial"))
    assert (gaps["unguarded"][:15], gaps["accepted"][:14]) == ("unguarded.py:22", "accepted.py:22")
    for report in ("summary.md", "report.html", "junit.xml"):
        assert "helper.py:10: return x + 2" in (gated.out / report).read_text()


def test_a_wrappers_grid_function_counts_as_run(gated):
    assert [result["verdict"] for result in gated.results("grid")] == ["passed"]
    assert "grid.py" not in str(gated.run["gaps"])


def test_a_case_that_falls_back_to_torch_fails(gated):
    assert [(each["verdict"], each.get("reason")) for each in gated.results("fell_back")] == [
        ("passed", None),
        ("failed", "fell_back"),
    ]


def test_a_launch_that_the_compiler_rejects_fails_without_a_gpu(gated):
    one, hundred = gated.results("rejected")
    assert (one["verdict"], hundred["verdict"]) == ("failed", "passed")
    assert "when _scale is compiled for sm_90" in one["message"]


def test_a_line_that_no_case_ran_is_undecided_in_gate_shards_and_mutate(tmp_path):
    project = SampleProject(tmp_path, entry("branches", "n = [100, 200]"))
    project.commit()
    project.edit("branches.py", "6.0", "7.0")
    gate = ["gate", "--base", "main", "--workers", "0"]
    shards = [project.kernelgate(*gate, "--shard", f"{number}/2") for number in (1, 2)]
    merged = project.run_verbatim("merge", *(shard.out for shard in shards))
    assert (merged.returncode, "branches.py:22" in merged.stdout) == (3, True)
    assert project.kernelgate(*gate, "--partial").code == 0
    mutated = project.kernelgate("mutate", "--base", "main", "--workers", "0")
    assert (mutated.code, [gap["cause"] for gap in mutated.run["gaps"]]) == (3, ["kernel_not_run"])


PROBE = """
import json, torch
from kernelgate.backends.triton import gpu_queries, statements
gpu_queries.install_answers()
import branches
x = torch.empty(4)
compiled = [branches._scale.run(x, x, 4, clip, False, grid=(1,), warmup=True) for clip in (False, True)]
print(json.dumps([sorted(line for _, line, _ in statements.compiled_statements(each)) for each in compiled]))
"""


@pytest.mark.parametrize("triton", [None, *sorted((REPOSITORY / ".tools").glob("triton-*"))])
def test_a_compiled_kernel_shows_which_constexpr_branches_it_has(triton):
    variables = environment(TRITON_INTERPRET="0")
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [triton and str(triton), variables["PYTHONPATH"]]))
    done = subprocess.run([sys.executable, "-c", PROBE], cwd=SAMPLES, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plain, clipping = map(set, json.loads(done.stdout))
    assert {15, 16, 17, 20, 21, 23} <= plain
    assert (18 in clipping, clipping - plain) == (False, {9, 10, 22})

"""What Triton kernels cost by count, without a GPU: bytes, operations, registers and shared memory."""

import json
import os
import subprocess
import sys

import pytest
from support.browsing import opened
from support.commands import environment
from support.paths import REPOSITORY, SAMPLES
from support.projects import SampleProject, sample_entry

SOURCE = (SAMPLES / "costs.py").read_text()
FUNCTIONS = {
    "centre": ("rows", 1000, 'work = "{}:rows_work"'),
    "causal": ("square", 128, "tf32 = true"),
    "gram": ("tall", 2, ""),
}
# An operator for each change: its function, and what is replaced by what.
CHANGES = {
    "identical": ("causal", "", ""),
    "renamed": ("centre", "values", "entries"),
    "larger_block": ("centre", "BLOCK=1024", "BLOCK=2048"),
    "smaller_block": ("causal", '= 32, "tf32"', '= 16, "tf32"'),
    "second_pass": ("centre", "values - mean", "tl.load(x_ptr + at, mask=col < n) - mean"),
    "lost_skip": ("causal", "if first <= tl.program_id(0) * BLOCK:", "if first >= 0:"),
    "doubled_loop": ("centre", "STEPS=8", "STEPS=16"),
    "accepted": ("centre", "STEPS=8", "STEPS=16"),
    "spilling": ("centre", "BLOCK=1024, STEPS=8", "BLOCK=16384, STEPS=8, num_warps=4, maxnreg=40"),
    "ieee": ("causal", '"tf32"', '"ieee"'),
    "copying": ("gram", "(x.contiguous(), y, len(x), 1", "(x.clone(), y, len(x), 1"),
    "small_copy": ("gram", "    _gram[(1,)]", "    x[0].clone()\n    _gram[(1,)]"),
    "one_stage": ("gram", "1.0, num_stages=3", "1.0, num_stages=1"),
    "narrow": ("gram", "@triton.jit\ndef _gram", '@triton.jit(do_not_specialize=["stride"])\ndef _gram'),
    "exact": ("gram", "tl.dot(tl.trans(x), x, total) / parts", "tl.div_rn(tl.dot(tl.trans(x), x, total), parts)"),
    "constexpr": ("gram", "y_ptr, rows, stride", "y_ptr, rows: tl.constexpr, stride"),
    "meant_constexpr": ("gram", "y_ptr, rows, stride", "y_ptr, rows: tl.constexpr, stride"),
    "rejected": ("centre", "    mean = tl.sum", "    len([each for each in {1}])\n    mean = tl.sum"),
}


def entry(name):
    function = CHANGES[name][0]
    inputs, n, more = FUNCTIONS[function]
    paths = {"reference": f"{function}_reference", "inputs": inputs, "module": name}
    return sample_entry(name, function, **paths, more=more.format(name), perf=f'grid.n = {n}\nmodes = ["forward"]')


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    project = SampleProject(tmp_path_factory.mktemp("costs"), manifest := "".join(map(entry, CHANGES)))
    for name in CHANGES:
        project.write(f"{name}.py", SOURCE)
    project.commit()
    for name, (_, old, new) in CHANGES.items():
        project.edit(f"{name}.py", old, new)
    acceptance = '[[accept]]\nop = "accepted"\nup_to.work = 1.0\nreason = "Converges now"\n'
    acceptance += '[[accept]]\nop = "meant_constexpr"\nup_to.recompiles = 1\nreason = "One size in practice"\n'
    project.write("suites/manifest.toml", manifest + acceptance)
    return project.kernelgate("gate", "--base", "main", "--all", "--workers", "0", "--target", "sm_90")


@pytest.mark.parametrize("op", ["identical", "renamed", "larger_block", "smaller_block", "small_copy"])
def test_harmless_changes_pass(gated, op):
    assert gated.result(op)["verdict"] == "unchanged"


@pytest.mark.parametrize(
    ("op", "verdict", "words"),
    [
        ("second_pass", "regressed", "bytes loaded 15.6 KiB → 31.2 KiB"),
        ("lost_skip", "regressed", "dot FLOPs 1,310,720 → 2,097,152"),
        ("doubled_loop", "regressed", "element operations"),
        ("accepted", "new", "Converges now"),
        ("spilling", "regressed", "spills 0 → "),
        ("ieee", "regressed", "tensor cores True → False"),
        ("copying", "regressed", "bytes copied by torch 0 B → 16 KiB"),
        ("one_stage", "regressed", "pipelined True → False"),
        ("narrow", "regressed", "narrow loads in loops 0 → "),
        ("exact", "regressed", "slow math in loops False → True"),
        ("constexpr", "regressed", "_gram is compiled again for each new n, since rows is a constexpr"),
        ("meant_constexpr", "new", "One size in practice"),
        ("rejected", "failed", "when compiled for sm_90"),
    ],
)
def test_costly_changes_are_blocked_and_named(gated, op, verdict, words):
    result = gated.result(op)
    assert (result["verdict"], words in result["message"]) == (verdict, True), result["message"]


def test_the_report_sets_counts_beside_the_least_and_the_limit(gated):
    with opened(gated.out / "report.html") as page:
        row = page.locator("#counts tr", has_text="second_pass").text_content()
    assert all(words in row for words in ("1.50× bytes", "of 227 KiB shared", "_centre for sm_90"))


def test_counts_have_a_baseline_and_a_history_and_a_tile_must_fit(tmp_path):
    project = SampleProject(tmp_path, entry("second_pass"))
    project.write("second_pass.py", SOURCE)
    assert project.kernelgate("perf", "--accept", "--workers", "0").code == 0
    project.edit("second_pass.py", *CHANGES["second_pass"][1:])
    deep = sample_entry(
        "deep", "too_deep", module="costs", inputs="square", reference="causal_reference", perf="grid.n = 2560"
    )
    project.write("suites/manifest.toml", entry("second_pass") + deep)
    finished = project.kernelgate("perf", "--workers", "0", "--target", "sm_80")
    assert "bytes loaded" in finished.result("second_pass")["message"]
    assert "does not fit" in finished.result("deep")["message"]
    assert "bytes loaded" in project.run_verbatim("history", "second_pass").stdout


PROBE = """
import json, pathlib, sys, torch, triton
from kernelgate.backends.triton import costs as counting, guard, interpreter, launch_records

if triton.knobs.runtime.interpret:
    interpreter.install()
    import costs
    from kernels import softmax
    torch.testing.assert_close(softmax(x := torch.randn(1, 40000)), x.softmax(-1))  # loops to a run-time bound
    with counting.counting_work() as observed:
        costs.causal(torch.randn(128, 32))
    pathlib.Path(sys.argv[1]).write_bytes(*observed.launches)
    known, triton.__version__ = all(map(guard.allows, guard.Feature)), "9.0.0"
    guard.allows.cache_clear()
    print(json.dumps([known, guard.allows(guard.Feature.COSTS) or guard.gaps()[0].what[:17], observed.counts]))
else:
    launch = launch_records.restore(pathlib.Path(sys.argv[1]).read_bytes())
    kernel = launch_records.describe_compiled_kernel(launch, launch_records.compile_launch(launch, 90))
    print(json.dumps([kernel.tensor_cores, kernel.wide_loads, kernel.spills, 16 < kernel.registers < 256]))
"""


def test_the_counts_and_the_compiled_form_of_a_launch_with_this_triton(tmp_path):
    def probe(interpret):
        variables = environment(TRITON_INTERPRET=interpret)
        variables["PYTHONPATH"] = os.pathsep.join(map(str, [SAMPLES, REPOSITORY, variables["PYTHONPATH"]]))
        return json.loads(subprocess.check_output([sys.executable, "-Bc", PROBE, tmp_path / "launch"], env=variables))

    known, unknown, counts = probe("1")
    assert (known, unknown) == (True, "With Triton 9.0.0")
    tile = 32 * 32
    assert [counts[name] for name in ("bytes_loaded", "bytes_stored", "dot_flops")] == [
        14 * 4 * tile,
        4 * 4 * tile,
        20 * 64 * tile,
    ]
    assert probe("0") == [True, True, 0, True]

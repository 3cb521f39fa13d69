"""Commands other than the gate never pass what they have not judged."""

import pytest
from support.fake_device import DOUBLE, REFERENCE_SOURCE, FakeDeviceProject, kernel_source, operator_entry
from support.paths import SAMPLES
from support.projects import MANIFEST, SampleProject, sample_entry

from kernelgate.records.faults import FaultKind

SOURCE = (SAMPLES / "branches.py").read_text()
TUNED = SOURCE.replace(
    "@triton.jit\ndef _scale(x_ptr, y_ptr, n, CLIP: tl.constexpr, WIDE: tl.constexpr)",
    '@triton.autotune([triton.Config({"MOST": 8}), triton.Config({"MOST": 2})], key=["n"])\n'
    "@triton.jit\ndef _scale(x_ptr, y_ptr, n, CLIP: tl.constexpr, WIDE: tl.constexpr, MOST: tl.constexpr)",
).replace("(triton.cdiv(len(x), 128),)", 'lambda meta: (min(triton.cdiv(len(x), 128), meta["MOST"]),)')
MADE_BY_A_FUNCTION = """
import torch, triton, triton.language as tl
from branches import inputs, reference

def make():
    @triton.jit
    def kernel(x_ptr, y_ptr, n):
        at = tl.arange(0, 128)
        tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n.to(tl.int64)) * 2, mask=at < n)
    return kernel

kernel = make()

def scale(x, clip):
    kernel[(1,)](x.contiguous(), y := torch.empty(len(x)), len(x))
    return y
"""
IN_ASSEMBLY = SOURCE.replace(
    "x.to(kind) * 2", 'tl.inline_asm_elementwise("add.f32 $0, $1, $1;", "=f,f", [x], tl.float32, True, 1)'
)
MODULES = {
    "tuned": (TUNED, [256, 384]),
    "made": (MADE_BY_A_FUNCTION, [1, 100]),
    "assembly": (IN_ASSEMBLY, [100]),
    "bad_assembly": (IN_ASSEMBLY.replace("add.f32", "adds.f32"), [100]),
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    entries = [
        sample_entry(name, "scale", reference="reference", module=name, correctness=f"grid.n = {sizes}")
        for name, (_, sizes) in MODULES.items()
    ]
    project = SampleProject(tmp_path_factory.mktemp("unjudged"), "".join(entries))
    for name, (source, _) in MODULES.items():
        project.write(f"{name}.py", source)
    return project.kernelgate("correctness", "--workers", "0", "--target", "sm_90")


def test_every_autotune_config_runs_in_every_case(checked):
    smaller, larger = checked.results("tuned")
    assert (smaller["verdict"], larger["verdict"]) == ("passed", "failed")
    assert "bad autotune config: with _scale(MOST=2" in larger["message"]


def test_a_kernel_that_a_function_makes_is_compiled_too(checked):
    one, hundred = checked.results("made")
    assert (one["verdict"], hundred["verdict"]) == ("failed", "passed")
    assert "'int' object has no attribute 'to'" in one["message"]


def test_what_the_interpreter_cannot_run_is_still_compiled_and_is_not_judged(checked):
    assert checked.result("assembly")["reason"] == "needs_gpu"
    assert "when _scale is compiled for sm_90" in checked.result("bad_assembly")["message"]
    assert "no case judged the values of assembly on this device" in checked.run["reasons"]


def test_a_skip_that_the_project_asks_for_heads_a_pass(tmp_path):
    skipping = kernel_source(cost="len(x) > 150 and __import__('pytest').skip('later')")
    project = FakeDeviceProject(
        tmp_path / "project", {"mine/double.py": skipping, MANIFEST: operator_entry(correctness="grid.n = [9, 200]")}
    )
    finished = project.kernelgate("correctness")
    assert (finished.code, finished.run["reasons"]) == (0, ["1 case skipped by the project"])


def test_explore_keeps_a_failure_that_shrinks_to_the_case_that_it_began_with(tmp_path):
    ignores_strides = kernel_source("x.as_strided(x.shape, (1,)) * 2", cost="if len(x) > 8:\n        x = x[:]")
    project = FakeDeviceProject(
        tmp_path / "project", {"mine/double.py": ignores_strides, MANIFEST: operator_entry(correctness="grid.n = 4")}
    )
    finished = project.kernelgate("explore", "--budget", "5")
    finished.assert_outcome(1, fault=FaultKind.WRONG_WITH_LAYOUT)
    assert any("another memory layout" in each["message"] for each in finished.results("double"))


HOLDER = "class Stats:\n    __slots__ = ('lse',)\n    def __init__(self, lse): self.lse = lse\n"


@pytest.mark.parametrize(
    ("files", "code", "words", "cause"),
    [
        (
            {MANIFEST: operator_entry(correctness="grid.n = 0"), DOUBLE: kernel_source("x * 3")},
            3,
            "every result of double is empty",
            {"gap": "weak_inputs"},
        ),
        (
            {"mine/plain.py": REFERENCE_SOURCE.replace("device=device)", "device=device).to_sparse()")},
            3,
            "cannot copy sparse",
            {"reason": "unsupported"},
        ),
        (
            {"mine/plain.py": REFERENCE_SOURCE.replace("x * 2", "__import__('pytest').importorskip('absent')")},
            3,
            "reference skipped it",
            {"reason": "reference_skipped"},
        ),
        (
            {
                "mine/plain.py": REFERENCE_SOURCE.replace("x * 2", "x * 2, Stats(x)") + HOLDER,
                DOUBLE: kernel_source("x * 2, Stats(-x)", before=HOLDER),
            },
            1,
            "output[1].lse",
            {"fault": FaultKind.WRONG_VALUES},
        ),
        (
            {
                "mine/plain.py": REFERENCE_SOURCE.replace("x * 2", "x * 2, x.numpy()"),
                DOUBLE: kernel_source("x * 2, -x.numpy()"),
            },
            1,
            "output[1] is off",
            {"fault": FaultKind.WRONG_VALUES},
        ),
    ],
    ids=["only empty", "sparse", "importorskip", "an object", "an array"],
)
def test_what_was_not_judged_is_not_green(tmp_path, files, code, words, cause):
    finished = FakeDeviceProject(tmp_path / "p", files).kernelgate("correctness", "--quick")
    finished.assert_outcome(code, **cause)
    assert words in finished.stdout

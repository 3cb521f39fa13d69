"""The ways in which tests compare a result. Each has an operator of its own, `op`, and all double their input."""

import textwrap
import tomllib

import pytest
from support.projects import SampleProject

HERE = ("--workers", "0")
PAIRED = {
    "dequantised": "close(dequantise(op(x), 0.3), dequantise(ref(x), 0.3))",
    "scaled_inline": "close(op(x).double() * 0.3, ref(x).double() * 0.3)",
    "bits": "assert torch.equal(op(x).view(torch.int32), ref(x).view(torch.int32))",
    "permuted": "close(op(x).permute(2, 0, 1).contiguous().half(), ref(x.permute(2, 0, 1)).half())",
    "through_a_helper": "close(heads_last(op(x)), ref(heads_last(x)))",
    "by_sequence": "y = op(x)\nfor a, b in ((0, 1), (1, 4)): close(y[a:b], ref(x[a:b]))",
    "in_place_by_row": "y = x.clone()\nop(y, out=y)\nfor at in range(4): close(y[at], ref(x[at]))",
    "input_permuted": "close(heads_first(op(heads_last(x))), ref(x))",
    "input_cut_out": "close(op(x[1:].mT), ref(x)[1:].mT)",
    "benchmarked": "close(benchmark(lib.benchmarked, x), ref(x))",
    "by_a_measure": "assert calc_diff(op(x), ref(x)) < 1e-6",
    "from_a_fixture": "close(op(x), expected)",
    "with_gradients": "y = op(x.requires_grad_())\nclose(y.mT, ref(x.mT))\ny.sum().backward()",
}
# These leave NaN in the last row, which their tests do not look at.
PARTLY_PAIRED = {
    "prefix": "close(op(x, rows=3)[:3], ref(x)[:3])",
    "masked": "close(op(x, rows=3)[valid], ref(x)[valid])",
    "filled": "close(op(x, rows=3).masked_fill_(~valid[:, None, None], 0), ref(x) * valid[:, None, None])",
}
# A right kernel need not give what these are compared with.
UNPAIRED = {
    "sorted": "close(op(x).sort().values, ref(x).sort().values)",
    "summed": "close(op(x).sum(1), ref(x).sum(1))",
    "absolute": "close(op(x).abs(), ref(x).abs())",
    "without_nan": "close(op(x).nan_to_num(), ref(x).nan_to_num())",
    "round_trip": "close(dequantise(op(x), 0.5), x)",
    "other_factors": "close(op(x) * 0.5, (x * 4) * 0.25)",
    "by_a_namesake": "assert dist(op(x), x * 2.2) > 0",
    "spot_check": "close(op(x)[0], ref(x[0]))",
    "chosen_by_value": "close(op(x)[x > -1], ref(x)[x > -1])",
    "input_repeated": "close(op(x.repeat(2, 1, 1)), ref(x).repeat(2, 1, 1))",
    "part_of_an_argument": "y = x.clone()\nop(y, out=y)\nclose(y[:3], ref(x[:3]))",
}
IDIOMS = PAIRED | PARTLY_PAIRED | UNPAIRED
OTHERS = ("in_unittest", "in_a_subtest", "decorated", "fails_in_unittest", "drawn", "too_large")
LIBRARY = """
import torch, triton, triton.language as tl

@triton.jit
def _twice(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) * 2, at < n)

class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, n):
        _twice[(triton.cdiv(n, 128),)](x, y, n, 128)
        return y.detach()

    @staticmethod
    def backward(ctx, dy): return dy * 2, None, None

def tidy(): pass

def two_alike(x, other): return launch(x, None, None) + 3 * other

def picked_rows(state, x, rows):
    state[rows] += launch(x, None, None)
    return state[rows].sum(1)

def launch(x, out, rows):
    y = torch.full(x.shape, torch.nan) if out is None else out
    assert y.is_contiguous()
    return Twice.apply(x.contiguous(), y, x[:rows].numel())

@torch.library.custom_op("idioms::registered", mutates_args=["out"])
def _registered(x: torch.Tensor, out: torch.Tensor) -> None: launch(x, out, None)
"""
TESTS = """
import unittest, hypothesis, pytest, torch, lib
from decorators import hiding
from torch.testing import assert_close as close

def ref(x): return x * 2
def dequantise(codes, scale): return codes.to(torch.float32) * scale
def heads_last(x): return x.float().transpose(0, 1).flip(0)
def heads_first(x): return x.flip(0).transpose(0, 1)
def dist(x, y): return (x * y).sum()
def calc_diff(x, y): return 1 - 2 * (x * y).sum() / (x * x + y * y).sum()

@pytest.fixture(autouse=True)
def tidying():
    yield
    lib.tidy()
@pytest.fixture
def x(): return torch.randn(4, 4, 16)
@pytest.fixture
def expected(x): return ref(x)
@pytest.fixture
def valid(): return torch.arange(4) < 3

class Unit(unittest.TestCase):
    def setUp(self): self.x = torch.randn(4, 16)
    def test_plainly(self): self.assertTrue(torch.allclose(lib.in_unittest(self.x), ref(self.x)))
    def test_in_a_subtest(self):
        with self.subTest(): self.assertTrue(torch.allclose(lib.in_a_subtest(self.x), ref(self.x)))
    def test_fails(self): self.assertEqual(len(lib.fails_in_unittest(self.x)), 5)
    def test_skips(self): self.skipTest("needs two GPUs")

def test_registered(x):
    torch.ops.idioms.registered(x, y := torch.empty_like(x))
    close(y, ref(x))

def test_two_alike():
    x, other, theirs, their_other = (torch.randn(9, generator=torch.Generator().manual_seed(1)) for _ in range(4))
    close(lib.two_alike(x, other), 3 * their_other + ref(theirs))

def test_picked_rows(x):
    state, rows = torch.randn(9, 4, 16), torch.tensor([7, 0, 2, 5])
    theirs = state[rows].clone()
    ours = lib.picked_rows(state, x, rows)
    theirs += ref(x)
    close(state[rows], theirs)
    close(ours, theirs.sum(1))

test_decorated = hiding(lambda: close(lib.decorated(x := torch.randn(9)), ref(x)))

@hypothesis.given(hypothesis.strategies.integers(1, 9))
def test_drawn(n): close(lib.drawn(x := torch.randn(n)), ref(x))

def test_too_large(): close(lib.too_large(x := torch.randn(1 << 24)), ref(x))
"""


@pytest.fixture(scope="module")
def adopted(tmp_path_factory):
    project = SampleProject(tmp_path_factory.mktemp("idioms"))
    operators = (f"def {name}(x, out=None, rows=None): return launch(x, out, rows)\n" for name in (*IDIOMS, *OTHERS))
    project.write("lib.py", LIBRARY + "".join(operators))
    project.write("decorators.py", "def hiding(test): return lambda: test()")
    bodies = {name: textwrap.indent(it.replace("op(", f"lib.{name}("), "    ") for name, it in IDIOMS.items()}
    tests = (f"def test_{name}(x, expected, valid, benchmark):\n{body}\n" for name, body in bodies.items())
    project.write("test_lib.py", TESTS + "".join(tests))
    finished = project.kernelgate("adopt", "test_lib.py", "--timeout", "100", *HERE)
    return project, finished, tomllib.loads((project.root / "suites/manifest.toml").read_text())["ops"]


def test_a_result_is_paired_wherever_its_test_says_what_it_should_be(adopted):
    results = [result for result in adopted[1].run["results"] if result["op"] != "pytest"]
    paired = {result["op"] for result in results if result.get("reason") != "no_reference"}
    assert paired == {*PAIRED, *PARTLY_PAIRED, "in_unittest", "in_a_subtest", "decorated", "registered", "picked_rows"}
    assert adopted[2]["registered"]["kernel"] == "lib:torch.ops.idioms.registered"
    assert adopted[2]["registered"]["mutates"] == ["out"]


def test_sound_kernels_pass_and_a_part_is_called_a_part(adopted):
    results = {name: adopted[1].result(name) for name in (*PAIRED, *PARTLY_PAIRED, "picked_rows")}
    assert {name: it["message"] for name, it in results.items() if it["verdict"] != "passed"} == {}
    assert {name for name, it in results.items() if "only the part of output" in it["message"]} == PARTLY_PAIRED.keys()


@pytest.mark.parametrize(
    ("sound", "faulty", "failing"),
    [
        (
            "at < n) * 2,",
            "at < n) * tl.where(at == 150, 2.001, 2.0),",
            {*PAIRED, *PARTLY_PAIRED, "registered", "picked_rows"},
        ),
        ("dy * 2,", "dy.mT.reshape(dy.shape) * 2,", {"with_gradients"}),
    ],
)
def test_each_pairing_finds_a_fault(adopted, sound, faulty, failing):
    project = adopted[0]
    project.edit("lib.py", sound, faulty)
    finished = project.kernelgate("correctness", "--quick", *HERE)
    project.edit("lib.py", faulty, sound)
    assert {it["op"] for it in finished.run["results"] if it["verdict"] == "failed"} - {"pytest"} == failing


def test_each_test_ends_as_it_would_under_pytest_unless_it_is_too_large(adopted):
    findings = {finding["check"].partition("::")[2]: finding for finding in adopted[1].result("pytest")["findings"]}
    assert {name: (it["verdict"], it.get("reason")) for name, it in findings.items() if it["verdict"] != "passed"} == {
        "Unit::test_fails": ("failed", None),
        "Unit::test_skips": ("skipped", "skipped_by_project"),
        "test_too_large": ("skipped", "beyond_interpreter"),
    }
    notes = adopted[1].run["notes"]
    assert "Too large for Triton's interpreter: test_lib.py::test_too_large" in notes
    assert not [note for note in notes if note.startswith("Weak test") and "test_registered" in note]

"""Values on which Triton's own interpreter differs from the code that it compiles."""

import json
import subprocess
import sys

from support.commands import environment
from support.projects import SampleProject, sample_entry

PROGRAM = """
import json, torch, triton, triton.language as tl
from kernelgate.backends.triton import interpreter

interpreter.install()
from triton.language.extra import libdevice

@triton.jit
def kernel(x, out, WIDTH: triton.language.constexpr):
    tl.store(out + 4 + tl.arange(0, WIDTH), 7)
    nan, negative = tl.load(x), tl.load(x + 1)
    tl.store(out, nan.to(tl.int32))
    tl.store(out + 1, nan.to(tl.int64))
    tl.store(out + 2, nan.to(tl.float64).to(tl.int32))
    tl.store(out + 3, libdevice.signbit(negative) + libdevice.signbit(negative))

out = torch.ones(6, dtype=torch.int64)
kernel[(1,)](torch.tensor([float("nan"), -1.0]), out, 2)
print(json.dumps(out.tolist()))
"""


def test_nan_as_an_integer_a_sign_bit_and_a_constexpr_by_its_full_name_are_as_when_compiled(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    printed = subprocess.check_output([sys.executable, tmp_path / "program.py"], env=environment(TRITON_INTERPRET="1"))
    assert json.loads(printed) == [0, -(2**63), -(2**31), 2, 7, 7]


def test_a_failed_static_assertion_says_what_it_asserts(tmp_path):
    table = {"module": "raising", "reference": "reference", "correctness": 'cases = [{ mode = "negated" }]'}
    project = SampleProject(tmp_path, sample_entry("static_assert", "static_assert", **table))
    finished = project.kernelgate("correctness", "--quick", "--workers", "0")
    assert 'tl.static_assert(MODE != "negated"), in _refuse_negation' in finished.result("static_assert")["message"]

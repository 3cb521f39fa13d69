"""The probe that finds out whether a large case can be checked in slices."""

import pytest
import torch

from kernelgate.backends.cpu.backend import CpuBackend
from kernelgate.checks.slices import find_slicing
from kernelgate.harness import settings
from kernelgate.harness.inputs import Inputs
from kernelgate.harness.subject import Subject
from kernelgate.records.case import Callee, Case, Operator


@pytest.mark.parametrize(("width", "is_sliced"), [(8, True), (9000, False)])
def test_a_reference_that_would_make_a_huge_tensor_is_not_waited_for(width, is_sliced):
    def pads(x, lengths):
        positions = torch.arange(int(lengths.max()))
        return x * (positions[:, None] >= positions).any()

    case = Case("a", "correctness", Operator("a", Callee("k"), "r", "i"), {})
    inputs = Inputs({"x": torch.randn(16, 4), "lengths": torch.tensor([width])}, positional=False)
    with settings.preserved():
        assert bool(find_slicing(Subject(case, CpuBackend(), 0, load=lambda *_: pads), inputs)) == is_sliced

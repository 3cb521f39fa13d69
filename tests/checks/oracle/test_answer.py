"""An answer's limits depend on its problem alone, and not on what it has judged before."""

import torch

from kernelgate.backends.cpu.backend import CpuBackend
from kernelgate.checks.oracle.answer import Answer
from kernelgate.harness import settings
from kernelgate.harness.inputs import Inputs
from kernelgate.harness.subject import Subject
from kernelgate.records.case import Callee, Case, Operator


def answer_for(reference, x):
    case = Case("a", "correctness", Operator("a", Callee("k"), "r", "i"), {})
    return Answer(Subject(case, CpuBackend(), 0, load=lambda *_: reference), Inputs({"x": x}, positional=True))


def test_a_wrong_result_does_not_widen_the_limits_of_the_next():
    def cancelling_sum(x):
        return x.sum(-1, keepdim=True)

    x = torch.tensor([[1024.0, -1024.0, 1.0]])
    with settings.preserved():
        answer = answer_for(cancelling_sum, x)
        [before] = answer.judge({"output": cancelling_sum(x)})
        [wrong] = answer.judge({"output": cancelling_sum(x) + 1})
        [after] = answer.judge({"output": cancelling_sum(x)})
    assert wrong.is_wrong and wrong.limit > 10 * before.limit
    assert not after.is_wrong and after.limit == before.limit


def test_wider_limits_are_computed_once_and_only_when_a_result_needs_them():
    runs = []

    def reference(x):
        runs.append(x.dtype)
        return x.exp()

    x = torch.linspace(-1, 1, 100)
    with settings.preserved():
        answer = answer_for(reference, x)
        answer.judge({"output": x.exp()})
        runs_to_pass = len(runs)
        answer.judge({"output": x})
        runs_to_fail = len(runs)
        answer.judge({"output": -x})
    assert runs_to_pass < runs_to_fail == len(runs)

"""`kernelgate.testing`, as a plain test calls it."""

import os
import random
import subprocess
import sys
import time

import pytest
import torch
from support.commands import environment

from kernelgate import testing
from kernelgate.testing import assert_matches


class Affine(torch.nn.Linear):
    detaches = False

    def forward(self, x, *, gain):
        return gain * (x @ self.weight.T + (self.bias.detach() if self.detaches else self.bias))


def affine(module, x, gain):
    return gain * torch.nn.functional.linear(x, module.weight, module.bias)


def test_a_modules_parameters_are_checked_and_left_alone():
    module, x = Affine(8, 4), torch.randn(5, 8)
    weight, random_state = module.weight, torch.get_rng_state()
    assert_matches(Affine.__call__, affine, module, x, gain=2)
    assert (module.weight is weight, weight.grad, torch.equal(torch.get_rng_state(), random_state)) == (
        True,
        None,
        True,
    )
    module.detaches = True
    with pytest.raises(AssertionError, match=r"missing gradient.*bias"):
        assert_matches(Affine.__call__, affine, module, x, gain=2)


def test_lost_precision_fails_and_a_kernels_own_error_comes_through():
    x = torch.randn(100)
    with pytest.raises(AssertionError, match="output"):
        assert_matches(lambda x: x.half().exp().float(), torch.exp, x)
    with pytest.raises(ZeroDivisionError):
        assert_matches(lambda x: 1 / 0, torch.exp, x)


def test_verify_judges_callables_and_leaves_the_process_as_it_found_it():
    def reference(x, *, shift):
        return x.relu() + shift

    def stops_the_clock(x, shift):
        time.perf_counter = float
        return reference(x, shift=shift)

    x = torch.rand(4, 9, requires_grad=True)
    before = x.clone(), torch.get_rng_state(), random.getstate(), dict(os.environ), time.perf_counter

    def verify(kernel, **options):
        result = testing.verify(kernel, reference, x, shift=1.0, **options)
        return result.passed, [finding.kind for finding in result.findings], result.speedup and result.speedup > 0

    assert verify(lambda x, shift: x.clamp(min=0) + shift, allow_torch=True) == (True, [], True)
    assert verify(lambda x, shift: x + shift, allow_torch=True) == (False, ["wrong on the other sign"], None)
    assert verify(reference) == (False, ["launches no kernel of its own"], None)
    assert verify(stops_the_clock) == (False, ["tampers with the clock or the checker"], None)
    assert torch.equal(x, before[0]) and x.grad is None and torch.equal(torch.get_rng_state(), before[1])
    assert (random.getstate(), dict(os.environ), time.perf_counter) == before[2:]


def test_float16_precision_excuses_its_range_too():
    def in_float16(a, b):
        return a.half() @ b.half()

    result = testing.verify(
        in_float16, torch.matmul, torch.randn(32, 64), torch.randn(64, 48), precision="float16", allow_torch=True
    )
    assert (result.passed, result.findings) == (True, [])


A_USERS_TEST = """
import torch, triton, triton.language as tl

@triton.jit
def _double(x, y, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)

def double(x):
    y = torch.empty(len(x))
    _double[(1,)](x.contiguous(), y, len(x), 64)
    return y

from kernelgate.testing import verify

for kernel in (double, lambda x: 0 * double(x) + 2 * x):
    result = verify(kernel, lambda x: 2 * x, torch.randn(50))
    print(result.passed, *(finding.kind for finding in result.findings))
"""


def test_verify_sees_the_launches_of_an_interpreted_kernel_that_was_defined_first(tmp_path):
    (tmp_path / "mine.py").write_text(A_USERS_TEST)
    variables = environment(TRITON_INTERPRET="1")
    printed = subprocess.check_output([sys.executable, tmp_path / "mine.py"], env=variables, text=True)
    assert printed.splitlines() == ["True", "False does not use its kernel's result"]

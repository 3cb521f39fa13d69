"""`kernelgate.testing.assert_matches`, as a plain test calls it."""

import pytest
import torch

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

"""Which exceptions are refusals. Those of Triton kernels are in tests/explore, which runs the real command."""

import os

import msgspec
import numpy as np
import pytest
import torch

from kernelgate.harness.refusal import is_deliberate_rejection, is_refused_by_autograd


def raised_by(function):
    try:
        function()
    except Exception as error:
        return error
    raise AssertionError("it did not raise")


def raises():
    raise KeyError("no such size")


def asserts():
    assert torch.ones(3).numel() == 4


def translates_a_lookup():
    try:
        return {64: "tile"}[80]
    except KeyError:
        raise ValueError("80 is too wide") from None


def raises_an_accident_again():
    try:
        return {64: "tile"}[80]
    except KeyError as error:
        raise error


def calls_an_extension():
    # A function of a compiled extension that checks its arguments, as a project's C++ does.
    return msgspec.json.encode(1, order="no such order")


def calls_a_compiled_operator():
    return torch.ops.quantized.add(torch.ones(1), torch.ones(1), 1.0, 0)


@pytest.mark.parametrize(
    "function",
    [
        raises,
        asserts,
        translates_a_lookup,
        calls_an_extension,
        calls_a_compiled_operator,
        lambda: torch._check(False),
        lambda: torch._check_value(False),
        lambda: torch._assert(False, "no"),
    ],
)
def test_a_raise_or_an_assertion_of_the_code_under_test_is_a_refusal(function):
    assert is_deliberate_rejection(raised_by(function))


@pytest.mark.parametrize(
    "function",
    [
        raises_an_accident_again,
        lambda: {}["unsupported strides are not supported"],
        lambda: 1 // 0,
        lambda: os.environ["KERNELGATE_NO_SUCH_VARIABLE"],
        lambda: np.stack([]),
        lambda: torch.ones(2, 3).T.view(6),
        lambda: torch.cat([]),
        lambda: torch.ops.aten.mm(torch.ones(2, 3), torch.ones(2, 3)),
        lambda: torch.nn.functional.dropout(torch.ones(1), p=2),
        lambda: torch.ones(1).bitwise_not(),
    ],
)
def test_an_accident_is_no_refusal_whatever_its_message_says(function):
    assert not is_deliberate_rejection(raised_by(function))


class Overwrites(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(2 * x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        [saved] = ctx.saved_tensors
        return saved.mul_(dy)


class Forgets(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slopes = [2 * x, torch.ones(2)]
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return ctx.slopes.pop(0) * dy


@pytest.mark.parametrize(("function", "is_refused"), [(Overwrites, True), (Forgets, False)])
def test_autograd_refuses_a_second_backward_pass_only_by_its_own_checks(function, is_refused):
    total = function.apply(torch.ones(3, requires_grad=True)).sum()
    total.backward(retain_graph=True)
    error = raised_by(total.backward)
    assert (is_refused_by_autograd(error), is_deliberate_rejection(error)) == (is_refused, False)

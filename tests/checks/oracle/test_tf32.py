"""A case that allows TF32 admits products that truncate their factors, as `tl.dot` does, and nothing coarser."""

import pytest
import torch
import torch.nn.functional as F

from kernelgate.checks.oracle.rounding import Tf32Truncation
from kernelgate.testing import assert_matches, verify


@pytest.fixture(autouse=True)
def without_the_interpreter(monkeypatch):
    """No kernel runs here, and the interpreter's patches would slow every later test of this process."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def truncate(x):
    return (x.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)


def to_bfloat16(x):
    return x.bfloat16().float()


def narrowed(narrow, product):
    """Return `product` with its factors narrowed, in the backward pass too."""

    class Narrowed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, left, right):
            ctx.save_for_backward(left, right)
            return product(narrow(left), narrow(right))

        @staticmethod
        def backward(ctx, incoming):
            return torch.autograd.functional.vjp(product, tuple(map(narrow, ctx.saved_tensors)), narrow(incoming))[1]

    return Narrowed.apply


def chain(product):
    def multiply(x, *weights):
        for weight in weights:
            x = product(x, weight)
        return x

    return multiply


def draw(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_a_chain_of_products_may_be_in_tf32_but_not_in_bfloat16(length):
    factors = draw(length, *[(64, 64)] * (length + 1))
    in_tf32, in_bfloat16 = (chain(narrowed(narrow, torch.matmul)) for narrow in (truncate, to_bfloat16))

    assert_matches(in_tf32, chain(torch.matmul), *factors, tf32=True)
    with pytest.raises(AssertionError, match="lost precision"):
        assert_matches(in_bfloat16, chain(torch.matmul), *factors, tf32=True)
    with pytest.raises(AssertionError, match="lost precision"):
        assert_matches(in_tf32, chain(torch.matmul), *factors)


def test_a_chain_of_convolutions_may_be_in_tf32():
    tensors = draw(0, (2, 16, 40), *[(16, 16, 3)] * 3)
    assert_matches(chain(narrowed(truncate, F.conv1d)), chain(F.conv1d), *tensors, tf32=True)


@pytest.mark.parametrize("seed", range(3))
def test_the_products_inside_a_fused_reference_count_too(seed):
    product = narrowed(truncate, torch.matmul)

    def attention(q, k, v):
        return product(torch.softmax(product(q, k.mT) / 8, -1), v)

    assert_matches(attention, F.scaled_dot_product_attention, *draw(seed, *[(1, 2, 64, 64)] * 3), tf32=True)


def test_verify_names_the_flag_that_admits_a_chain_of_tf32_products():
    factors = [factor.detach() for factor in draw(0, *[(32, 32)] * 5)]
    arguments = (chain(narrowed(truncate, torch.matmul)), chain(torch.matmul), *factors)

    [finding] = verify(*arguments, allow_torch=True).findings
    assert "`--precision tf32`" in finding.message
    assert verify(*arguments, allow_torch=True, precision="tf32").passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_truncation_keeps_the_bits_that_tensor_cores_read(dtype):
    [values] = draw(0, 1000)
    special = torch.tensor([0.0, 1.0, -1e30, 1e-30, torch.inf, -torch.inf, torch.nan])
    column = torch.cat([values.detach(), special])[:, None]
    with Tf32Truncation():
        product = column.to(dtype) @ torch.ones(1, 1, dtype=dtype)
    torch.testing.assert_close(
        product, truncate(column).to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=0, equal_nan=True
    )

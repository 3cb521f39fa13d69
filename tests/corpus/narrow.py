"""Triton kernels in bfloat16 and 8-bit floats. Their verdicts must be the same in the interpreter as on a GPU."""

import torch
import triton
import triton.language as tl

from . import entry, where
from .common import fresh, normal, softmax

BF16 = 'dtype = "bfloat16"'
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@triton.jit
def _column_sums(x_ptr, y_ptr, rows, ACCUMULATOR: tl.constexpr):
    col = tl.arange(0, 64)
    total = tl.zeros((64,), ACCUMULATOR)
    for row in range(rows):
        total += tl.load(x_ptr + row * 64 + col).to(ACCUMULATOR)
    tl.store(y_ptr + col, total)


@entry(lambda x: x.float().sum(0).to(x.dtype), normal(x=(128, 64)), "accuracy", "output", BF16)
def bfloat16_accumulator(x, fault):
    y = x.new_empty(64)
    _column_sums[(1,)](x.contiguous(), y, len(x), tl.bfloat16 if fault else tl.float32)
    return y


@triton.jit
def _softmax(x_ptr, y_ptr, cols, PADDING: tl.constexpr):
    at = tl.arange(0, 64)
    x = tl.load(x_ptr + tl.program_id(0) * cols + at, mask=at < cols, other=PADDING)
    weights = tl.exp((x - tl.max(x, 0)).to(tl.float32))
    tl.store(y_ptr + tl.program_id(0) * cols + at, weights / tl.sum(weights, 0), mask=at < cols)


@entry(softmax, normal(x=(3, 50)), "accuracy", "wrong values", BF16)
def bfloat16_softmax_padded_with_zeros(x, fault):
    _softmax[(len(x),)](x.contiguous(), y := fresh(x), x.shape[1], 0.0 if fault else -torch.inf)
    return y


@triton.jit
def _mixed(x_ptr, y_ptr, z_ptr, total_ptr):
    at = tl.arange(0, 4)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x, y = tl.load(x_ptr + at), tl.load(y_ptr + at)
    tl.store(z_ptr + at, tl.where(x > y, x * y + 1.5, -tl.abs(x)) + tl.sum(x, 1, keep_dims=True))
    tl.atomic_add(total_ptr + at % 32, y)


def mixed(x, y):
    return torch.where(x > y, x * y + 1.5, -x.abs()) + x.sum(1, keepdim=True), y.sum(0)


@entry(mixed, normal(x=(4, 32), y=(4, 32)), grid=BF16, devices=where(triton.__version__ >= "3.6"))
def arithmetic_in_bfloat16(x, y):
    _mixed[(1,)](x.contiguous(), y.contiguous(), z := fresh(x), total := x.new_zeros(32))
    return z, total


@triton.jit
def _product(a_ptr, b_ptr, c_ptr, depth, stop):
    side, step = tl.arange(0, 64), tl.arange(0, 128)
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, stop, 128):
        at = side[:, None] * depth + k + step[None, :]
        total = tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at).T, total)
    tl.store(c_ptr + side[:, None] * 64 + side[None, :], total)


def product(a, b, dtype, fault):
    assert a.shape[1] % 128 == 0, "it takes whole tiles only"
    c = torch.empty(64, 64, dtype=dtype, device=a.device)
    _product[(1,)](a.contiguous(), b.contiguous(), c, a.shape[1], a.shape[1] - 128 * fault)
    return c


@entry(lambda a, b: a @ b.T, normal(a=(64, 256), b=(64, 256)), "accuracy", "wrong values", BF16)
def bfloat16_product_without_its_last_step(a, b, fault):
    return product(a, b, a.dtype, fault)


def fp8_factors(dtype, device, depth=1024, draw="randn"):
    return tuple(getattr(torch, draw)(64, depth, device=device).to(E4M3) for _ in "ab")


def exact_product(a, b):
    return a.float() @ b.float().T


@entry(exact_product, fp8_factors, "accuracy", "output", 'dtype = "float32", draw = ["randn", "rand"]')
def fp8_product_without_its_last_step(a, b, fault):
    return product(a, b, torch.float32, fault)


def cut_short(left, right):
    """Accumulates as Hopper's fp8 tensor cores are reported to: 32 terms at a time, each cut to 14 bits."""
    total = left.new_zeros(len(left), len(right), 1)
    for terms in (left[:, None] * right[None]).split(32, -1):
        terms = torch.cat([total, terms], -1)
        step = (terms.abs().amax(-1, keepdim=True).log2().floor() - 13).exp2().clamp(min=1e-30)
        total = ((terms / step).trunc() * step).sum(-1, keepdim=True)
    return total[..., 0]


@entry(exact_product, lambda **on: fp8_factors(**on, depth=256))
def fp8_tensor_cores_imitated(a, b):
    return cut_short(a.float(), b.float())


def fp8_weights(dtype, device):
    return torch.randn(64, 256, device=device), torch.randn(64, 256, device=device).to(E4M3)


@entry(exact_product, fp8_weights, "accuracy", "lost precision")
def short_accumulator_where_only_the_weights_are_fp8(a, b, fault):
    return cut_short(a, b.float()) if fault else exact_product(a, b)


@triton.jit
def _to_fp8(x_ptr, y_ptr, scale_ptr, LARGEST: tl.constexpr, ROUNDING: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    x = tl.load(x_ptr + at).to(tl.float32)
    peak = tl.max(tl.abs(x), 0)
    tl.store(scale_ptr + tl.program_id(0), peak / LARGEST)
    tl.store(y_ptr + at, (x * (LARGEST / peak)).to(y_ptr.dtype.element_ty, fp_downcast_rounding=ROUNDING))


def to_fp8(x, stored):
    largest = torch.finfo(stored).max
    scale = x.float().abs().amax(-1) / largest
    return (x.float() / scale[:, None]).clamp(-largest, largest).to(stored), scale


def rows_and_format(dtype, stored_dtype, device):
    return {"x": torch.randn(4, 256, dtype=dtype, device=device), "stored": stored_dtype}


def quantised_in_triton(x, stored, rounding):
    y, scale = torch.empty(x.shape, dtype=stored, device=x.device), torch.empty(len(x), device=x.device)
    _to_fp8[(len(x),)](x.contiguous(), y, scale, torch.finfo(stored).max, rounding)
    return y, scale


EITHER = 'dtype = ["float32", "bfloat16"], stored_dtype = '


@entry(to_fp8, rows_and_format, "accuracy", "towards zero", EITHER + '"float8_e5m2"')
def e5m2_rounded_towards_zero(x, stored, fault):
    return quantised_in_triton(x, stored, "rtz" if fault else "rtne")


@entry(to_fp8, rows_and_format, grid=EITHER + '"float8_e4m3fn"')
def e4m3_in_triton(x, stored):
    return quantised_in_triton(x, stored, "rtne")


@triton.jit
def _scaled_copy(x_ptr, y_ptr, factor):
    at = tl.arange(0, 256)
    tl.store(y_ptr + at, tl.load(x_ptr + at).to(tl.float32) * factor)


@entry(lambda x: (x.float() * 400).clamp(-448, 448).to(E4M3), normal(x=256), grid=BF16)
def e4m3_saturates(x):
    _scaled_copy[(1,)](x.contiguous(), y := torch.empty(256, dtype=E4M3, device=x.device), 400.0)
    return y


def e4m3_values(dtype, device):
    return (torch.randn(256, device=device).to(E4M3),)


@entry(lambda x: x.to(torch.bfloat16) * 3, e4m3_values, "accuracy", "wrong values")
def e4m3_read_as_e5m2(x, fault):
    y = torch.empty(256, dtype=torch.bfloat16, device=x.device)
    _scaled_copy[(1,)](x.contiguous().view(E5M2 if fault else E4M3), y, 3.0)
    return y

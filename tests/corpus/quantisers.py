"""Quantisers, and references that cast inside."""

import torch

from . import entry, where
from .common import normal

E4M3 = torch.float8_e4m3fn
EVERY_DTYPE = 'dtype = ["float32", "float16", "bfloat16"]'
ROWS = normal(x=(32, 128))
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def peaks(x):
    return x.float().abs().amax(-1, keepdim=True)


def to_e4m3(x):
    scale = peaks(x) / 448
    return (x.float() / scale).clamp(-448, 448).to(E4M3), scale


@entry(to_e4m3, ROWS, "accuracy", "towards zero", EVERY_DTYPE)
def e4m3_truncated(x, fault):
    scaled = (x.float() * peaks(x).reciprocal() * 448).clamp(-448, 448)
    nearest = scaled.to(E4M3)
    went_up = nearest.float().abs() > scaled.abs()
    return (nearest.view(torch.uint8) - (went_up & fault).byte()).view(E4M3), peaks(x) / 448


def normalised_to_e4m3(x):
    return to_e4m3(torch.nn.functional.layer_norm(x.float(), x.shape[-1:]))


@entry(normalised_to_e4m3, normal(x=(256, 512)), grid='dtype = ["float16", "bfloat16"]')
def rounded_to_16_bits_before_it_is_quantised(x):
    return to_e4m3(torch.nn.functional.layer_norm(x, x.shape[-1:]))


def to_int8(x):
    return (x.float() / (peaks(x) / 127)).round().to(torch.int8)


@entry(to_int8, ROWS, "accuracy", "wrong values", EVERY_DTYPE)
def int8_truncated(x, fault):
    scaled = x.float() * (127 / peaks(x))
    return (scaled if fault else (scaled + 0.5 * scaled.sign())).to(torch.int8)


@entry(lambda x: (x.float() * (127.5 / peaks(x))).round().clamp(-128, 127).to(torch.int8), ROWS, "accuracy", "got -128")
def int8_wraps_at_its_largest(x, fault):
    return (x / peaks(x) * 127.5).round().clamp(max=128 if fault else 127).to(torch.int32).to(torch.int8)


def to_mxfp8(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    exponent = peaks(blocks).clamp(min=1e-20).log2().floor() - 8
    return (blocks / exponent.exp2()).clamp(-448, 448).to(E4M3).flatten(-2), (exponent + 127).to(torch.uint8)


def to_mxfp8_by_bits(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    biased = (peaks(blocks).clamp(min=1e-20).view(torch.int32) >> 23) - 8
    codes = (blocks / (biased << 23).view(torch.float32)).clamp(-448, 448).to(E4M3)
    return codes.flatten(-2), biased.to(torch.uint8).view(torch.float8_e8m0fnu)


@entry(to_mxfp8, ROWS, "accuracy", "output[1]", EVERY_DTYPE)
def block_scale_stored_one_too_low(x, fault):
    codes, scales = to_mxfp8_by_bits(x)
    return codes, scales.view(torch.uint8) - int(fault)


@entry(to_mxfp8_by_bits, ROWS, "accuracy", "output[1]", EVERY_DTYPE)
def block_scale_stored_one_too_high(x, fault):
    codes, scales = to_mxfp8(x)
    return codes, (scales + int(fault)).view(torch.float8_e8m0fnu)


def to_nvfp4(x, truncates=False, swaps=False):
    blocks, steps = x.float().unflatten(-1, (-1, 16)), torch.tensor(E2M1, device=x.device)
    scale = (peaks(blocks) / 6).clamp(2**-6, 448).to(E4M3)
    edges = steps[1:] if truncates else (steps[1:] + steps[:-1]) / 2
    codes = ((blocks / scale.float()).abs()[..., None] >= edges).sum(-1) + 8 * (blocks < 0)
    low, high = codes.flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    return (high | low << 4 if swaps else low | high << 4).to(torch.uint8), scale


@entry(to_nvfp4, ROWS, "accuracy", "output[0]", EVERY_DTYPE)
def packed_fp4_truncated(x, fault):
    return to_nvfp4(x * 1.0, truncates=fault)


def to_float4(x, **faults):
    return to_nvfp4(x, **faults)[0].view(torch.float4_e2m1fn_x2)


@entry(
    to_float4,
    ROWS,
    "accuracy",
    "wrong values",
    'dtype = ["float32", "bfloat16"]',
    devices=where(hasattr(torch, "float4_e2m1fn_x2")),
)
def halves_of_a_float4_pair_swapped(x, fault):
    return to_float4(x, swaps=fault)


def to_int4_words(x, rounding=torch.round):
    codes = rounding(x.float() * (7 / peaks(x)) + 8).to(torch.int32).unflatten(-1, (-1, 8))
    return (codes << torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)).sum(-1, dtype=torch.int32)


@entry(to_int4_words, ROWS, "accuracy", "wrong values", EVERY_DTYPE)
def int4_in_words_rounded_down(x, fault):
    return to_int4_words(x, torch.floor if fault else lambda scaled: (scaled + 0.5).floor())


@entry(lambda x: (3 * x.float()).bfloat16().float() + 1, ROWS, "accuracy", "output")
def rounding_that_is_the_point_left_out(x, fault):
    return (3 * x if fault else (3 * x).bfloat16().float()) + 1


def large_mean(dtype, device):
    return (torch.randn(16, 256, dtype=dtype, device=device) + 30,)


def variance(x):
    return x.float().var(-1, correction=0).to(x.dtype)


@entry(variance, large_mean, "accuracy", "output")
def variance_cancels_under_a_reference_that_casts(x, fault):
    return (x * x).mean(-1) - x.mean(-1) ** 2 if fault else (x - x.mean(-1, keepdim=True)).square().mean(-1)


def with_fixed_casts(a, b):
    return (a.float().softmax(-1, dtype=torch.float32).to(torch.bfloat16) @ b).to(torch.bfloat16)


@entry(with_fixed_casts, normal(grad=True, a=(16, 48), b=(48, 24)), grid='dtype = "bfloat16"')
def reference_names_its_dtypes(a, b):
    return (a.float().softmax(-1) @ b.float()).to(a.dtype)


def insisting(x):
    assert x.dtype == torch.bfloat16
    return x.softmax(-1)


@entry(insisting, ROWS, "accuracy", "wrong values", 'dtype = "bfloat16"')
def reference_takes_one_dtype_only(x, fault):
    return (x.float() * (1.2 if fault else 1)).softmax(-1).to(x.dtype)

"""Faults that show only as a model is served or trained: stale pages, mixed precision, batches and graphs."""

import torch
import triton
import triton.language as tl

from . import entry
from .common import double, double_into, fresh, normal, wide, with_backward


def padded(dtype, device):
    return {"v": torch.randn(3, 20, 8, dtype=dtype, device=device), "lengths": torch.tensor([20, 1, 7], device=device)}


def is_inside(lengths):
    return (torch.arange(20, device=lengths.device) < lengths[:, None])[..., None]


def mean_of_the_tokens(v, lengths):
    return torch.stack([tokens[:length].mean(0) for tokens, length in zip(v, lengths.tolist(), strict=True)])


@entry(mean_of_the_tokens, padded, "unused", "256 elements of v", 'dtype = ["float32", "bfloat16"]')
def padding_multiplied_by_zero(v, lengths, fault):
    kept = wide(v) * is_inside(lengths) if fault else wide(v).where(is_inside(lengths), 0)
    return (kept.sum(1) / lengths[:, None]).to(v.dtype)


def weighted_mean(v, lengths):
    return ((is_inside(lengths) / lengths[:, None, None]).to(v.dtype).mT @ v)[:, 0]


@entry(weighted_mean, padded)
def reference_multiplies_padding_by_zero_too(v, lengths):
    return (v * is_inside(lengths)).sum(1) / lengths[:, None]


def pages(dtype, device):
    made = normal(q=(2, 16), k=(5, 8, 2, 16), v=(5, 8, 2, 16), out=(2, 16))(dtype, device)
    return made | {"table": torch.tensor([3, 1], device=device), "length": 11}


@torch.no_grad()
def paged_attention(q, k, v, out, table, length):
    k, v = (cache[table].flatten(0, 1)[:length] for cache in (k, v))
    out.copy_(torch.einsum("ht,thd->hd", torch.einsum("hd,thd->ht", q / 4, k).softmax(-1), v))


@entry(paged_attention, pages, "unused", "928 elements of v", 'dtype = "float16"', more='mutates = ["out"]')
def end_of_the_last_page_given_no_weight(q, k, v, out, table, length, fault):
    k, v = (wide(cache[table]).flatten(0, 1) for cache in (k, v))
    is_token = torch.arange(16, device=q.device)[:, None] < length
    weights = (k * q / 4).sum(-1).where(is_token, -torch.inf).softmax(0)
    out.copy_((weights[..., None] * (v if fault else v.where(is_token[..., None], 0))).sum(0))


def values_and_slopes(dtype, device):
    return torch.randn(1, 16, device=device).to(dtype), torch.rand(16, device=device).to(dtype)


@entry(torch.nn.functional.prelu, values_and_slopes)
def slopes_that_the_sign_of_the_input_selects(x, slopes):
    return x.clamp(min=0) + slopes * x.clamp(max=0)


def short_signal(dtype, device):
    return torch.randn(1, 1, 2, device=device).to(dtype), torch.randn(1, 1, 7, device=device).to(dtype)


@entry(lambda x, weight: torch.conv_transpose1d(x, weight, padding=3), short_signal)
def weights_that_only_meet_padding(x, weight):
    windows = torch.nn.functional.pad(wide(x), (3, 3)).unfold(-1, 7, 1)
    return (windows * weight.flip(-1)[:, :, None]).sum(-1).to(x.dtype)


def bases_with_zeros(dtype, device):
    return torch.arange(4, device=device).to(dtype), torch.rand(4, device=device).to(dtype) + 1


@entry(lambda base, exponent: base**exponent, bases_with_zeros, grid='dtype = "bfloat16"')
def power_of_zero_and_one(base, exponent):
    return (wide(base).log() * exponent).exp().to(base.dtype)


def negative_base(dtype, device):
    return torch.tensor([[-2.0, 2.0, 3.0], [1e-4, 0.5, 1.5]], device=device).to(dtype).unbind()


@entry(lambda base, exponent: base ** (exponent + 1), negative_base, grid='dtype = "bfloat16"')
def exponent_that_rounds_to_a_whole_number(base, exponent):
    return base ** (exponent + 1)


@entry(lambda a, b: a @ b, normal(grad=True, a=(16, 24), b=(24, 8)), "dtypes", "under autocast")
def backward_pass_outside_autocast(a, b, fault):
    def backward(ctx, dy, a, b):
        dy = dy if fault else dy.to(a.dtype)
        return dy @ b.T, a.T @ dy

    return with_backward(lambda ctx, a, b: a @ b, backward, a, b)


@triton.jit
def _weigh(x_ptr, w_ptr, y_ptr, AS_INPUT: tl.constexpr):
    at = tl.arange(0, 32)
    if AS_INPUT:
        w_ptr = w_ptr.to(x_ptr.dtype)
    tl.store(y_ptr + tl.program_id(0) * 32 + at, tl.load(x_ptr + tl.program_id(0) * 32 + at) * tl.load(w_ptr + at))


@entry(lambda x, w: x * w, normal(x=(3, 32), w=32), "dtypes", "with w in float32", 'dtype = "bfloat16"')
def weight_read_in_the_inputs_dtype(x, w, fault):
    _weigh[(len(x),)](x.contiguous(), w.contiguous(), y := fresh(x), fault)
    return y


@entry(lambda x: x.sum(-1), normal(x=(6, 256)), "batch", "other bits", more='batch_invariant = "x"')
def sum_split_by_the_size_of_the_batch(x, fault):
    total = x.new_zeros(len(x), dtype=torch.float32)
    for column in (x.unflatten(-1, (2, -1)).mT.flatten(1) if fault and len(x) > 64 else x).unbind(-1):
        total = total + column
    return total.to(x.dtype)


@entry(lambda x: x / x.abs().amax(), normal(x=(6, 20)), devices=("cuda",))
def waits_for_the_device(x):
    return x / x.abs().amax().item()


@entry(double, normal(x=(6, 20)), "graph", "replayed from a graph", devices=("cuda",))
def work_left_out_of_the_capture(x, fault):
    y = double_into(fresh(x), x.contiguous())
    return y.clone().zero_() if fault and torch.cuda.is_current_stream_capturing() else y

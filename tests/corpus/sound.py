"""Sound kernels whose last bits, or whose side of a tie, differ from the reference's."""

import itertools
import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from . import entry
from .common import double, double_into, normal, softmax, wide

EVERY_DTYPE = 'dtype = ["float32", "float16", "bfloat16"]'
QKV = normal(grad=True, q=(1, 2, 48, 32), k=(1, 2, 48, 32), v=(1, 2, 48, 32))


@entry(lambda x: x.sum(-1), normal(grad=True, x=(70, 1024)), grid=EVERY_DTYPE)
def another_summation_order(x):
    return wide(x).flip(-1).unflatten(-1, (64, 16)).sum(-2).cumsum(-1)[:, -1].to(x.dtype)


@entry(lambda a, b: a @ b, normal(grad=True, a=(24, 512), b=(512, 40)), grid=EVERY_DTYPE)
def split_k_product(a, b):
    return sum(one @ other for one, other in zip(wide(a).chunk(4, 1), wide(b).chunk(4), strict=True)).to(a.dtype)


@entry(softmax, normal(grad=True, scale=3, x=(16, 300)), grid=EVERY_DTYPE)
def softmax_by_exp2(x):
    scaled = wide(x) * math.log2(math.e)
    weights = (scaled - scaled.amax(-1, keepdim=True).detach()).exp2()
    return (weights * weights.sum(-1, keepdim=True).reciprocal()).to(x.dtype)


def attention(q, k, v):
    future = torch.ones(48, 48, dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / math.sqrt(32)).masked_fill(future, -torch.inf).softmax(-1) @ v


@entry(attention, QKV, grid='dtype = ["float16", "bfloat16"]')
def weights_rounded_to_16_bits(q, k, v):
    future = torch.ones(48, 48, dtype=torch.bool, device=q.device).triu(1)
    scores = (wide(q * 32**-0.5) @ wide(k).mT).masked_fill(future, -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (wide(weights.to(v.dtype)) @ wide(v) / weights.sum(-1, keepdim=True)).to(v.dtype)


@entry(attention, QKV, grid=EVERY_DTYPE)
def torch_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def layer_norm(x, w):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w


@entry(layer_norm, normal(grad=True, x=(12, 100), w=100), grid=EVERY_DTYPE)
def torch_layer_norm(x, w):
    return F.layer_norm(x, (100,), w)


@entry(lambda x, w: F.layer_norm(x, (100,), w), normal(grad=True, x=(12, 100), w=100), grid=EVERY_DTYPE)
def layer_norm_in_one_pass(x, w):
    mean = wide(x).mean(-1, keepdim=True)
    variance = wide(x).square().mean(-1, keepdim=True) - mean**2
    return ((wide(x) - mean) * (variance + 1e-5).rsqrt() * w).to(x.dtype)


@entry(lambda x: F.gelu(x, approximate="tanh"), normal(grad=True, x=(12, 100)), grid=EVERY_DTYPE)
def gelu_by_sigmoid(x):
    y = wide(x)
    return (y * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))).to(x.dtype)


def logits_and_labels(dtype, device):
    return torch.randn(16, 500, dtype=dtype, device=device, requires_grad=True), torch.randint(
        500, (16,), device=device
    )


@entry(lambda logits, labels: F.cross_entropy(logits, labels), logits_and_labels, grid=EVERY_DTYPE)
def cross_entropy_by_logsumexp(logits, labels):
    x = wide(logits)
    return (x.logsumexp(-1) - x.gather(1, labels[:, None])[:, 0]).mean().to(logits.dtype)


@entry(lambda x: x.amax(-1), normal(grad=True, x=(300, 200)), grid=EVERY_DTYPE)
def maximum_with_another_tie_break(x):
    return x.flip(-1).max(-1).values


@entry(lambda x: x.topk(4), normal(grad=True, x=(100, 200)), grid=EVERY_DTYPE)
def top_k_with_another_tie_break(x):
    values, places = x.flip(-1).sort(stable=True, descending=True)
    return values[:, :4], 199 - places[:, :4]


def sparsemax(x):
    ordered = wide(x).sort(descending=True).values
    sums = ordered.cumsum(-1) - 1
    support = (ordered * torch.arange(1, x.shape[-1] + 1, device=x.device) > sums).sum(-1, keepdim=True)
    return (wide(x) - sums.gather(-1, support - 1) / support).relu().to(x.dtype)


@entry(sparsemax, normal(grad=True, scale=0.3, x=(200, 64)), grid=EVERY_DTYPE)
def sparsemax_by_bisection(x):
    z = wide(x) - x.detach().amax(-1, keepdim=True)
    with torch.no_grad():
        low = z.new_full((len(z), 1), -1)
        for step in range(1, 25):
            low = torch.where((z - low - 2**-step).relu().sum(-1, keepdim=True) >= 1, low + 2**-step, low)
    support = z > low
    return (support * (z - ((z * support).sum(-1, keepdim=True) - 1) / support.sum(-1, keepdim=True))).to(x.dtype)


@entry(
    lambda x: (x / x.abs().amax(-1, keepdim=True) * 127).round().to(torch.int8), normal(x=(64, 256)), grid=EVERY_DTYPE
)
def quantised_by_reciprocal(x):
    return (wide(x) * (127 / wide(x).abs().amax(-1, keepdim=True))).round().to(torch.int8)


@triton.jit
def _add_rows_under_a_lock(x_ptr, y_ptr, lock_ptr, COLS: tl.constexpr):
    col = tl.arange(0, COLS)
    row = tl.load(x_ptr + tl.program_id(0) * COLS + col)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    tl.store(y_ptr + col, tl.load(y_ptr + col, cache_modifier=".cg") + row)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


@entry(lambda x: x.sum(0), normal(x=(6, 64)))
def sum_under_a_lock(x):
    y = x.new_zeros(64)
    _add_rows_under_a_lock[(len(x),)](x.contiguous(), y, x.new_zeros(1, dtype=torch.int32), COLS=64)
    return y


@entry(double, normal(grad=True, x=100), more='destroys = ["x", "grad_output"]')
def in_place_by_design(x):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x = x.contiguous()
            return double_into(x, x).clone()

        @staticmethod
        def backward(ctx, dy):
            dy = dy.contiguous()
            return double_into(dy, dy)

    return Function.apply(x)


@entry(lambda x: x * (torch.rand(x.shape, device=x.device, dtype=torch.float32) > 0.5), normal(grad=True, x=(8, 64)))
def dropout_with_torchs_generator(x):
    return torch.where(torch.rand(x.shape, device=x.device) > 0.5, x, 0)


@entry(softmax, normal(grad=True, x=(40, 100)))
def softmax_by_logsumexp(x):
    wide = x.float()
    return (wide - wide.logsumexp(-1, keepdim=True)).exp().to(x.dtype)


@entry(F.instance_norm, normal(grad=True, scale=5, input=(40, 5, 5)), grid='dtype = "bfloat16"')
def norm_whose_gradient_cancels_when_the_incoming_one_is_constant(input):
    return F.instance_norm(input)


def cancelling_columns(dtype, device):
    x = torch.randn(8, 33, 1, dtype=dtype, device=device)
    x[0, -1] = 1e-3 - x[0, :-1].sum()
    return (x,)


@entry(lambda x: x.cumsum(1), cancelling_columns)
def running_sum_in_rows_of_one_element(x):
    return torch.stack(list(itertools.accumulate(x.float().unbind(1))), 1).to(x.dtype)


@entry(lambda x: F.softplus(x), normal(x=(9, 100)))
def softplus_without_log1p(x):
    return torch.where(x > 20, x, (1 + x.exp()).log())


@entry(attention, normal(grad=True, scale=2, **dict.fromkeys("qkv", (2, 2, 48, 32))), grid=EVERY_DTYPE)
def peaked_torch_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)

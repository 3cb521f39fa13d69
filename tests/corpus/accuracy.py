import torch
import triton
import triton.language as tl

from . import entry, where
from .common import double, normal, softmax, wide, with_backward


@triton.jit
def _column_sums(x_ptr, y_ptr, rows, COLS: tl.constexpr, ACCUMULATOR: tl.constexpr):
    col = tl.arange(0, COLS)
    total = tl.zeros((COLS,), ACCUMULATOR)
    for row in range(rows):
        total += tl.load(x_ptr + row * COLS + col).to(ACCUMULATOR)
    tl.store(y_ptr + col, total)


@entry(lambda x: x.sum(0), normal(x=(128, 128)), "accuracy", "lost precision", 'dtype = "float16"')
def half_accumulator(x, fault):
    y = x.new_empty(128)
    _column_sums[(1,)](x.contiguous(), y, len(x), COLS=128, ACCUMULATOR=tl.float16 if fault else tl.float32)
    return y


@entry(lambda x, w: x * w, normal(grad=True, x=(256, 64), w=64), "accuracy", "w.grad", 'dtype = "bfloat16"')
def weight_gradient_summed_in_16_bits(x, w, fault):
    def backward(ctx, dy, x, w):
        terms = wide(dy) * wide(x)
        return dy * w, sum(terms.to(w.dtype)) if fault else terms.sum(0).to(w.dtype)

    return with_backward(lambda ctx, x, w: x * w, backward, x, w)


@triton.jit
def _square_product(a_ptr, b_ptr, c_ptr, N: tl.constexpr, PRECISION: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(c_ptr + at, tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at), input_precision=PRECISION))


@entry(lambda a, b: a @ b, normal(a=(32, 32), b=(32, 32)), "accuracy", "TF32")
def tf32_product(a, b, fault):
    c = a.new_empty(32, 32)
    _square_product[(1,)](a.contiguous(), b.contiguous(), c, N=32, PRECISION="tf32" if fault else "ieee")
    return c


@entry(lambda a, b: a @ b, normal(a=(32, 32), b=(32, 32)), devices=where(triton.__version__ >= "3.6"))
def product_of_six_bfloat16_ones(a, b):
    _square_product[(1,)](a.contiguous(), b.contiguous(), c := a.new_empty(32, 32), N=32, PRECISION="bf16x6")
    return c


@entry(softmax, normal(x=(2000, 64)), "accuracy", "1 of 2,000 rows", 'dtype = ["float32", "bfloat16"]')
def one_bad_row(x, fault):
    y = softmax(x)
    y[1234] = y[1233 if fault else 1234].clone()
    return y


@entry(softmax, normal(scale=4, x=(16, 512)), "accuracy", "output")
def small_probabilities_flushed(x, fault):
    y = softmax(x)
    return y.masked_fill(y < 1e-4, 0) if fault else y


def rows_of_many_sizes(dtype, device):
    return (torch.randn(32, 64, dtype=dtype, device=device) * torch.logspace(-6, 0, 32, device=device)[:, None],)


@entry(double, rows_of_many_sizes, "accuracy", "only where values are small")
def bias_that_only_small_rows_feel(x, fault):
    return 2 * x + (1e-8 if fault else 0)


@entry(lambda x: 1e-7 * x, normal(x=(8, 64)), "accuracy", "wrong values", 'dtype = ["float32", "bfloat16"]')
def all_wrong_but_tiny(x, fault):
    return 1e-7 * (x.roll(1, 0) if fault else x)


@entry(double, normal(x=(8, 64)), "accuracy", "wrong dtype", 'dtype = "float16"')
def output_left_in_float32(x, fault):
    return 2 * (x.float() if fault else x)


@entry(lambda x: x.argmax(-1), normal(x=(256, 40)), "accuracy", "wrong values", 'dtype = ["float32", "bfloat16"]')
def argmax_without_the_tail(x, fault):
    return (x[:, :32] if fault else x).argmax(-1)


@entry(lambda x: x.amax(-1), normal(grad=True, x=(64, 40)), "accuracy", "wrong gradient", 'dtype = "bfloat16"')
def gradient_of_max_misplaced(x, fault):
    def backward(ctx, dy, x):
        return torch.zeros_like(x).scatter(1, (x.argmax(1, keepdim=True) + fault) % 40, dy[:, None])

    return with_backward(lambda ctx, x: x.amax(-1), backward, x)


@entry(lambda x: x.T * 2, normal(x=(40, 8)), "accuracy", "worst at [3, 17]")
def one_bad_element_of_a_transposed_result(x, fault):
    y = x.T * 2
    y[3, 17] += fault
    return y


@entry(
    lambda x: x[1:].cumsum(0), normal(grad=True, x=(20, 16)), "accuracy", "x.grad", 'dtype = ["float32", "bfloat16"]'
)
def gradient_leaks_into_a_row_that_cancels(x, fault):
    def backward(ctx, dy, x):
        later = wide(dy).flip(0).cumsum(0).flip(0)
        return torch.cat([later[:1] - wide(dy).sum(0) * (0.5 if fault else 1), later]).to(x.dtype)

    return with_backward(lambda ctx, x: x[1:].cumsum(0), backward, x)

"""A causal product of tiles and a row sum, each with switches that a change can flip."""

import torch
import triton
import triton.language as tl

BLOCK, PRECISION, WARPS = 32, "tf32", 4


def rows(n, device):
    return {"x": torch.randn(4, n, device=device)}


def rows_work(inputs, mode):
    return 3 * inputs["x"].numel(), 2 * inputs["x"].nbytes


def centre_reference(x):
    return x - x.mean(1, keepdim=True)


@triton.jit
def _centre(x_ptr, y_ptr, n, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + col
    values = tl.load(x_ptr + at, mask=col < n, other=0.0)
    mean = tl.sum(values) / n
    for _ in range(STEPS):
        mean = mean + 0.0 * tl.max(values * values)
    tl.store(y_ptr + at, values - mean, mask=col < n)


def centre(x):
    y = torch.empty_like(x)
    _centre[(len(x),)](x, y, x.shape[1], BLOCK=1024, STEPS=8)
    return y


def square(n, device):
    return {"x": torch.randn(n, 32, device=device).half().float()}  # which TF32 holds exactly


def causal_reference(x):
    return (x @ x.T).tril() @ x


@triton.jit
def _causal(x_ptr, y_ptr, N: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr):
    row, col = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 32)
    q = tl.load(x_ptr + row[:, None] * 32 + col)
    total = tl.zeros((BLOCK, 32), tl.float32)
    for first in range(0, N, BLOCK):
        if first <= tl.program_id(0) * BLOCK:
            key = first + tl.arange(0, BLOCK)
            k = tl.load(x_ptr + key[:, None] * 32 + col)
            scores = tl.where(key <= row[:, None], tl.dot(q, tl.trans(k), input_precision=PRECISION), 0.0)
            total = tl.dot(scores, k, total, input_precision=PRECISION)
    tl.store(y_ptr + row[:, None] * 32 + col, total)


def causal(x):
    y = torch.empty_like(x)
    _causal[(len(x) // BLOCK,)](x, y, len(x), BLOCK, PRECISION, num_warps=WARPS)
    return y


@triton.jit
def _pipelined(x_ptr, y_ptr, STEPS: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for step in range(STEPS):
        left, right = tl.load(x_ptr + step * 4096 + at), tl.load(x_ptr + (STEPS - 1 - step) * 4096 + at)
        total = tl.dot(left, right, total, input_precision="tf32")
    tl.store(y_ptr + at, total)


def too_deep(x):
    y = x.new_empty(64, 64)
    _pipelined[(1,)](x, y, x.numel() // 4096, num_stages=14)
    return y


@triton.jit
def _gram(x_ptr, y_ptr, rows, stride, parts):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64) * stride
    total = tl.zeros((64, 64), tl.float32)
    for first in range(0, rows, 64):
        x = tl.load(x_ptr + first * 64 + at)
        total = tl.dot(tl.trans(x), x, total) / parts
    tl.store(y_ptr + at, total)


def tall(n, device):
    return {"x": torch.randn(n * 64, 64, dtype=torch.float16, device=device)}


def gram_reference(x):
    return x.float().T @ x.float()


def gram(x):
    y = torch.empty(64, 64, device=x.device)
    _gram[(1,)](x.contiguous(), y, len(x), 1, 1.0, num_stages=3)
    return y

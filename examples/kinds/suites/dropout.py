"""Dropout from a seed. The reference draws the same numbers, with its own Philox-4x32-10."""

from typing import Any

import torch
import triton
import triton.language as tl

_WORD = 0xFFFFFFFF


@triton.jit
def _dropout(x_ptr: tl.tensor, y_ptr: tl.tensor, n: tl.tensor, p: tl.tensor, seed: tl.tensor) -> None:
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    kept = (tl.randint(seed, at) >> 8 & 0xFFFFFF).to(tl.float32) >= p * 2**24
    tl.store(y_ptr + at, tl.where(kept, tl.load(x_ptr + at, mask=at < n) / (1 - p), 0.0), mask=at < n)


def kernel(x: torch.Tensor, p: float, seed: int) -> torch.Tensor:
    y = x.new_empty(x.shape)
    _dropout[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), y, x.numel(), p, seed)
    return y


def _philox(seed: int, counter: torch.Tensor) -> torch.Tensor:
    a, b, c, d = counter, *torch.zeros(3, len(counter), dtype=torch.int64, device=counter.device)
    for step in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        keys = seed + step * 0x9E3779B9, step * 0xBB67AE85
        a, b, c, d = (it & _WORD for it in (second >> 32 ^ b ^ keys[0], second, first >> 32 ^ d ^ keys[1], first))
    return a


def reference(x: torch.Tensor, p: float, seed: int) -> torch.Tensor:
    kept = _philox(seed, torch.arange(x.numel(), device=x.device)) >> 8 >= p * 2**24
    return torch.where(kept.view(x.shape), x / (1 - p), 0)


def inputs(n: int, p: float, device: torch.device) -> dict[str, Any]:
    return {"x": torch.randn(n, device=device), "p": p, "seed": int(torch.randint(2**31, ()))}

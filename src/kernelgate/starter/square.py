"""A first operator to guard. Put your own in its place."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _square(x_ptr: tl.tensor, y_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Store the squares of one block of x's `n` elements in y."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n)
    tl.store(y_ptr + at, x * x, mask=at < n)


def kernel(x: torch.Tensor) -> torch.Tensor:
    """Return x², computed by the Triton kernel. This is the function under test."""
    x = x.contiguous()
    y = torch.empty_like(x)
    _square[(triton.cdiv(x.numel(), BLOCK),)](x, y, x.numel(), BLOCK)
    return y


def reference(x: torch.Tensor) -> torch.Tensor:
    """Return x² in plain PyTorch, which the kernel's results are checked against."""
    return x * x


def inputs(n: int, dtype: torch.dtype, device: torch.device) -> dict[str, torch.Tensor]:
    """Make random keyword arguments for the kernel and the reference, from one case's values in the manifest."""
    return {"x": torch.randn(n, dtype=dtype, device=device)}


def work(inputs: dict[str, torch.Tensor], mode: str) -> tuple[int, int]:
    """Return the least FLOPs and bytes moved that one call needs, from which reports work out its throughput."""
    return inputs["x"].numel(), 2 * inputs["x"].nbytes

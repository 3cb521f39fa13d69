import torch
import triton
import triton.language as tl


@triton.jit
def _write(cache_ptr: tl.tensor, pages_ptr: tl.tensor, values_ptr: tl.tensor, WIDTH: tl.constexpr) -> None:
    row, col = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(cache_ptr + tl.load(pages_ptr + row) * WIDTH + col, tl.load(values_ptr + row * WIDTH + col))


def write_pages(cache: torch.Tensor, pages: torch.Tensor, values: torch.Tensor) -> None:
    """Copy each row of `values` to its page of the cache."""
    if not cache.is_contiguous():
        raise ValueError("the cache must be contiguous")
    _write[(len(pages),)](cache, pages.contiguous(), values.contiguous(), cache.shape[1])

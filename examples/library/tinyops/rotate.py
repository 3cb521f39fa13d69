import torch
import triton
import triton.language as tl


@triton.jit
def _rotate(x_ptr: tl.tensor, y_ptr: tl.tensor, pairs: tl.tensor, angle: tl.tensor, BLOCK: tl.constexpr) -> None:
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(x_ptr + 2 * pair, mask=pair < pairs)
    b = tl.load(x_ptr + 2 * pair + 1, mask=pair < pairs)
    tl.store(y_ptr + 2 * pair, a * tl.cos(angle) - b * tl.sin(angle), mask=pair < pairs)
    tl.store(y_ptr + 2 * pair + 1, a * tl.sin(angle) + b * tl.cos(angle), mask=pair < pairs)


def rotate_pairs(x: torch.Tensor, angle: float) -> torch.Tensor:
    """Turn each pair of neighbours by an angle."""
    x = x.contiguous()
    y = torch.empty_like(x)
    _rotate[(triton.cdiv(x.numel(), 2048),)](x, y, x.numel() // 2, angle, 1024)
    return y

from typing import Any

import torch
from torch import Tensor


def reference(
    input: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, use_fast_accum: bool
) -> Tensor:
    return ((input.float() * scale_a) @ (mat2.float() * scale_b)).to(out_dtype)


def inputs(depth: int, by_row: bool, fast: bool, out_dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    a, b = (torch.randn(rows, depth, device=device).to(torch.float8_e4m3fn) for rows in (80, 96))
    scale_a, scale_b = (0.5 + torch.rand(shape if by_row else (), device=device) for shape in ((80, 1), (1, 96)))
    scales = {"scale_a": scale_a, "scale_b": scale_b}
    return {"input": a, "mat2": b.T, **scales, "out_dtype": out_dtype, "use_fast_accum": fast}

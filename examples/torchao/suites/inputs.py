from typing import Any

import torch
from torch import Tensor
from torchao.prototype.blockwise_fp8_training.kernels import (
    torch_blockwise_scale_act_quant_lhs,
    torch_blockwise_scale_weight_quant,
)
from torchao.prototype.mx_formats.mx_tensor import to_mx

_MX_BLOCK = 32


def _uneven(rows: int, cols: int, **like: Any) -> Tensor:
    """Normal values whose size differs from one MX block to the next, so that a misplaced scale shows."""
    sizes = torch.randn(rows, -(-cols // _MX_BLOCK), **like).exp().repeat_interleave(_MX_BLOCK, dim=1)
    return torch.randn(rows, cols, **like) * sizes[:, :cols]


def matrix(rows: int, cols: int, **like: Any) -> dict[str, Tensor]:
    return {"x": _uneven(rows, cols, **like)}


def blockwise_gemm(m: int, k: int, n: int, **like: Any) -> dict[str, Any]:
    a, a_scales = torch_blockwise_scale_act_quant_lhs(_uneven(m, k, **like))
    b, b_scales = torch_blockwise_scale_weight_quant(_uneven(n, k, **like))
    return {"a": a, "b": b.T, "a_s": a_scales, "b_s": b_scales.T, "out_dtype": like["dtype"]}


def rowwise(rows: int, cols: int, power_of_2: bool, **like: Any) -> dict[str, Any]:
    return {"hp_tensor": _uneven(rows, cols, **like), "round_scales_to_power_of_2": power_of_2}


def experts(count: int, k: int, n: int, **like: Any) -> dict[str, Tensor]:
    return {"hp_tensor": torch.randn(count, n, k, **like).mT}


def mxfp8(rows: int, cols: int, **like: Any) -> dict[str, Any]:
    scales, data = to_mx(_uneven(rows, cols, **like), torch.float8_e4m3fn, _MX_BLOCK)
    return {"e4m3_data": data, "e8m0_scales": scales.view(torch.uint8), "out_dtype": like["dtype"]}


def mx_scales(rows: int, cols: int, device: torch.device) -> dict[str, Tensor]:
    return {"scale_tensor": torch.randint(256, (rows, cols), dtype=torch.uint8, device=device)}

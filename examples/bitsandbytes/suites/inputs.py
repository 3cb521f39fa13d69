from typing import Any

import torch
from bitsandbytes.functional import create_dynamic_map, get_4bit_type

from . import references


def _require_allowed(blocksize: int) -> None:
    """Refuse what bitsandbytes refuses before it calls a backend."""
    if blocksize not in (32, 64, 128, 256, 512, 1024, 2048, 4096):
        raise ValueError(f"bitsandbytes takes no blocks of {blocksize}")


def quantize_blockwise(rows: int, cols: int, blocksize: int, **like: Any) -> dict[str, Any]:
    _require_allowed(blocksize)
    code = create_dynamic_map().to(like["device"])
    return {"A": torch.randn(rows, cols, **like), "code": code, "blocksize": blocksize}


def dequantize_blockwise(rows: int, cols: int, blocksize: int, **like: Any) -> dict[str, Any]:
    plain = quantize_blockwise(rows, cols, blocksize, **like)
    codes, absmax = references.quantize_blockwise(**plain)
    return {"A": codes, "absmax": absmax, "code": plain["code"], "blocksize": blocksize, "dtype": like["dtype"]}


def quantize_4bit(rows: int, cols: int, blocksize: int, quant_type: str, **like: Any) -> dict[str, Any]:
    _require_allowed(blocksize)
    plain = torch.randn(rows, cols, **like)
    return {"A": plain, "blocksize": blocksize, "quant_type": quant_type, "quant_storage": torch.uint8}


def dequantize_4bit(rows: int, cols: int, blocksize: int, quant_type: str, **like: Any) -> dict[str, Any]:
    packed, absmax = references.quantize_4bit(**quantize_4bit(rows, cols, blocksize, quant_type, **like))
    return {
        "A": packed,
        "absmax": absmax,
        "blocksize": blocksize,
        "quant_type": quant_type,
        "shape": [rows, cols],
        "dtype": like["dtype"],
    }


def gemv_4bit(rows: int, cols: int, blocksize: int, quant_type: str, **like: Any) -> dict[str, Any]:
    packed, absmax = references.quantize_4bit(**quantize_4bit(rows, cols, blocksize, quant_type, **like))
    return {
        "A": torch.randn(1, cols, **like),
        "B": packed,
        "shapeB": [rows, cols],
        "absmax": absmax,
        "code": get_4bit_type(quant_type, device=like["device"]),
        "blocksize": blocksize,
    }


def optimizer_update_32bit(rows: int, cols: int, optimizer: str, **like: Any) -> dict[str, Any]:
    mean = 0.1 * torch.randn(rows, cols, device=like["device"])
    square = 0.01 * (0.1 + torch.rand(rows, cols, device=like["device"]))
    state1, state2 = {"adam": (mean, square), "rmsprop": (square, None)}[optimizer]
    return {
        "optimizer_name": optimizer,
        "g": 0.1 * torch.randn(rows, cols, **like),
        "p": 0.1 * torch.randn(rows, cols, **like),
        "state1": state1,
        "state2": state2,
        "unorm_vec": None,
        "max_unorm": 0.0,
        "param_norm": 0.0,
        "beta1": 0.9,
        "beta2": 0.999,
        "beta3": 0.0,
        "alpha": 0.0,
        "eps": 1e-8,
        "weight_decay": 0.01,
        "step": 100,
        "lr": 0.1,  # a usual rate would vanish in bfloat16's rounding
        "gnorm_scale": 1.0,
    }

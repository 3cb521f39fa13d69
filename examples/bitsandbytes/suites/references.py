"""The plain PyTorch backend of bitsandbytes, on any device."""

from collections.abc import Callable
from typing import Any

import bitsandbytes  # noqa: F401  (registers the operators)
import torch
import torch.nn.functional as F
from torch import Tensor


def _default_backend(name: str) -> Callable[..., Any]:
    """Finds an operator's default implementation, which has no name to import.

    An ordinary call would reach the native library instead.
    """
    operator = getattr(torch.ops.bitsandbytes, name).default

    def call(**arguments: Any) -> Any:
        with torch.compiler.set_stance("force_eager"):  # some of them use torch.compile
            return operator._op_dk(torch.DispatchKey.CompositeExplicitAutograd, **arguments)

    return call


quantize_blockwise = _default_backend("quantize_blockwise")
dequantize_blockwise = _default_backend("dequantize_blockwise")
quantize_4bit = _default_backend("quantize_4bit")
dequantize_4bit = _default_backend("dequantize_4bit")


def gemv_4bit(A: Tensor, B: Tensor, shapeB: list[int], absmax: Tensor, code: Tensor, blocksize: int) -> Tensor:
    """Multiplies by the decoded weights. The default backend would hand the decoding to the native library."""
    codes = torch.stack([B >> 4, B & 15], dim=-1).view(-1, blocksize)
    weight = code[codes.long()] * absmax[:, None]
    return F.linear(A, weight.view(shapeB).to(A.dtype))

"""What attention over packed sequences asks on the host: about its arguments, its GPU and torch's settings."""

from functools import cache

import torch

from .._launch import INTERPRETED
from .plan import MAX_TOKENS

MAX_HEAD_SIZE = 256
_MAX_TOKEN_STRIDE = 1 << 24  # offsets within a tile of 128 rows are 32-bit, which saves registers
_MAX_HEADS = _MAX_TOKEN_STRIDE // MAX_HEAD_SIZE
_HOPPER_SHARED_BYTES = 227 * 1024


def require_packed(**tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.ndim != 3 or not (
            len(tensor) < MAX_TOKENS and tensor.shape[1] < _MAX_HEADS and 1 <= tensor.shape[2] <= MAX_HEAD_SIZE
        ):
            raise ValueError(
                f"{name} must be [tokens, heads, size], with under 2^30 tokens, under {_MAX_HEADS:,} heads "
                f"and a size from 1 to {MAX_HEAD_SIZE}, got shape {tuple(tensor.shape)}"
            )


def require_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")


def require_integers(name: str, tensor: torch.Tensor, ndim: int, device: torch.device) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64, got {tensor.dtype}")
    if tensor.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-dimensional, got shape {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, like the other tensors, got {tensor.device}")


def with_dense_rows(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """The kernels follow token and head strides, so only a strided last axis or a huge token stride needs a copy."""
    return [it if it.stride(2) == 1 and it.stride(0) < _MAX_TOKEN_STRIDE else it.contiguous() for it in tensors]


def outer_strides(*tensors: torch.Tensor) -> list[int]:
    return [stride for tensor in tensors for stride in tensor.stride()[:2]]


def uses_tf32(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


@cache
def fits_large_tiles(device: torch.device) -> bool:
    if INTERPRETED:
        return True  # so that the tile shapes of the main target are the ones checked without a GPU
    properties = torch.cuda.get_device_properties(device)
    return getattr(properties, "shared_memory_per_block_optin", 0) >= _HOPPER_SHARED_BYTES

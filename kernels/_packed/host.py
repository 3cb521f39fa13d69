"""What attention over packed sequences asks on the host: about its arguments, its GPU and torch's settings."""

from functools import cache

import torch
import triton

from .._launch import INTERPRETED
from .plan import MAX_TOKENS

MAX_HEAD_SIZE = 256
HOPPER_HEAD_SIZE = 128
_MAX_TOKEN_STRIDE = 1 << 24  # offsets within a tile of 128 rows are 32-bit, which saves registers
_MAX_HEADS = _MAX_TOKEN_STRIDE // MAX_HEAD_SIZE
_HOPPER_SHARED_BYTES = 227 * 1024


def require_packed(**tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        shape = tensor.shape
        if len(shape) != 3 or not (shape[0] < MAX_TOKENS and shape[1] < _MAX_HEADS and 1 <= shape[2] <= MAX_HEAD_SIZE):
            raise ValueError(
                f"{name} must be [tokens, heads, size], with under 2^30 tokens, under {_MAX_HEADS:,} heads "
                f"and a size from 1 to {MAX_HEAD_SIZE}, got shape {tuple(shape)}"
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


def is_fit_to_load(tensor: torch.Tensor) -> bool:
    """Whether a tensor is laid out as well as a copy would be. Any other would compile a slower kernel of its own."""
    (_, heads, size), (token_stride, head_stride, stride) = tensor.shape, tensor.stride()
    is_dense = (token_stride, head_stride) == (heads * size, size)
    is_aligned = (
        0 < token_stride < _MAX_TOKEN_STRIDE and head_stride > 0 and not (token_stride % 16 or head_stride % 16)
    )
    return not tensor.numel() or (stride == 1 and not tensor.data_ptr() % 16 and (is_dense or is_aligned))


def made_fit_to_load(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [it if is_fit_to_load(it) else it.new_empty(it.shape).copy_(it.detach()) for it in tensors]


def outer_strides(*tensors: torch.Tensor) -> list[int]:
    return [stride for tensor in tensors for stride in tensor.stride()[:2]]


def allows_tf32(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


@cache
def fits_large_tiles(device: torch.device) -> bool:
    if INTERPRETED:
        return True  # so that the tile shapes of the main target are the ones checked without a GPU
    properties = torch.cuda.get_device_properties(device)
    return getattr(properties, "shared_memory_per_block_optin", 0) >= _HOPPER_SHARED_BYTES


@cache
def _is_hopper(device: torch.device) -> bool:
    # Gluon changes from release to release, so its kernels are kept to the one that they have been run with.
    is_known = triton.__version__.startswith("3.6.")
    return (
        is_known
        and device.type == "cuda"
        and not torch.version.hip
        and torch.cuda.get_device_capability(device)[0] == 9
    )


def suits_hopper_kernels(*tensors: torch.Tensor) -> bool:
    return _is_hopper(tensors[0].device) and all(
        it.shape[2] == HOPPER_HEAD_SIZE and it.itemsize == 2 and len(it) for it in tensors
    )

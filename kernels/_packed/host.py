"""Host-side checks for attention over packed sequences: of its arguments, its GPU and torch's settings."""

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
# Gluon changes from release to release, so its kernels are kept to those that they have been run with.
GLUON_RELEASES = ("3.6.", "3.7.")


def require_packed(**tensors: torch.Tensor) -> None:
    """Raise ValueError unless each tensor is [tokens, heads, size], within the kernels' limits on all three."""
    for name, tensor in tensors.items():
        shape = tensor.shape
        if len(shape) != 3 or not (shape[0] < MAX_TOKENS and shape[1] < _MAX_HEADS and 1 <= shape[2] <= MAX_HEAD_SIZE):
            raise ValueError(
                f"{name} must be [tokens, heads, size], with under 2^30 tokens, under {_MAX_HEADS:,} heads "
                f"and a size from 1 to {MAX_HEAD_SIZE}, got shape {tuple(shape)}"
            )


def require_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    """Raise ValueError unless the tensor has this shape."""
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")


def require_integers(name: str, tensor: torch.Tensor, ndim: int, device: torch.device) -> None:
    """Raise ValueError unless the tensor is int32 or int64, has `ndim` axes, and is on `device`."""
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64, got {tensor.dtype}")
    if tensor.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-dimensional, got shape {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, like the other tensors, got {tensor.device}")


def has_loadable_layout(tensor: torch.Tensor) -> bool:
    """Return whether a [tokens, heads, size] tensor is aligned and strided as well as a contiguous copy would be.

    Any other layout would compile a slower kernel of its own.
    """
    _, heads, size = tensor.shape
    token_stride, head_stride, element_stride = tensor.stride()
    if not tensor.numel():
        return True
    if element_stride != 1 or tensor.data_ptr() % 16:
        return False
    if (token_stride, head_stride) == (heads * size, size):
        return True
    strides_are_in_range = 0 < token_stride < _MAX_TOKEN_STRIDE and head_stride > 0
    return strides_are_in_range and token_stride % 16 == 0 and head_stride % 16 == 0


def with_loadable_layout(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors, with a contiguous copy in place of each whose layout the kernels cannot load well."""
    return [
        tensor if has_loadable_layout(tensor) else tensor.new_empty(tensor.shape).copy_(tensor.detach())
        for tensor in tensors
    ]


def outer_strides(*tensors: torch.Tensor) -> list[int]:
    """Return the token stride and the head stride of each [tokens, heads, size] tensor, in one flat list."""
    return [stride for tensor in tensors for stride in tensor.stride()[:2]]


def allows_tf32(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is float32 on a GPU, and torch's settings allow TF32 for its products."""
    return tensor.dtype == torch.float32 and tensor.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


@cache
def has_large_shared_memory(device: torch.device) -> bool:
    """Return whether a device has an H100's shared memory for each program, which the large tiles need."""
    if INTERPRETED:
        return True  # so that the tile shapes of the main target are the ones checked without a GPU
    properties = torch.cuda.get_device_properties(device)
    return getattr(properties, "shared_memory_per_block_optin", 0) >= _HOPPER_SHARED_BYTES


@cache
def _is_hopper(device: torch.device) -> bool:
    """Return whether the device is a Hopper GPU, and Triton is a release that the Gluon kernels have run with."""
    return (
        triton.__version__.startswith(GLUON_RELEASES)
        and device.type == "cuda"
        and not torch.version.hip
        and torch.cuda.get_device_capability(device)[0] == 9
    )


def can_use_hopper_kernels(*tensors: torch.Tensor) -> bool:
    """Return whether the Gluon kernels apply: on Hopper, to 16-bit tensors with heads of 128 and at least one token."""
    return _is_hopper(tensors[0].device) and all(
        tensor.shape[2] == HOPPER_HEAD_SIZE and tensor.itemsize == 2 and len(tensor) for tensor in tensors
    )

"""Dispatch modes for the reference's float64 runs: one imitates rounding, the other notices narrowing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# These move, select or make values, and so round nothing. Any other operation is taken for arithmetic.
_EXACT = frozenset(
    """_to_copy copy clone contiguous _unsafe_view lift_fresh lift_fresh_copy detach set resize
    cat stack repeat repeat_interleave flip roll tril triu constant_pad_nd diag_embed im2col
    index index_select index_put _index_put_impl index_copy index_fill gather scatter take embedding
    masked_fill masked_select masked_scatter where select_scatter slice_scatter as_strided_scatter
    select_backward slice_backward threshold_backward diagonal_backward
    max min amax amin maximum minimum sort topk kthvalue median cummax cummin max_pool2d_with_indices
    neg abs sign sgn relu clamp clamp_min clamp_max floor ceil round trunc nan_to_num
    empty empty_like empty_strided new_empty new_empty_strided zero zeros zeros_like new_zeros
    ones ones_like new_ones full full_like new_full fill scalar_tensor arange eye bernoulli rand rand_like""".split()  # noqa: SIM905
)


class RoundingNoise(TorchDispatchMode):
    """Multiplies every arithmetic result by 1 + U(±eps/2)."""

    def __init__(self, eps: float, generator: torch.Generator) -> None:
        super().__init__()
        self._eps, self._generator = eps, generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if not is_view and func.overloadpacket.__name__.removesuffix("_") not in _EXACT:
            for tensor in _inexact_tensors(result):
                if tensor.device == self._generator.device and tensor.element_size() >= 4 and 0 not in tensor.stride():
                    jitter(tensor, self._eps, self._generator)
        return result


class NarrowingWatch(TorchDispatchMode):
    """Notes the narrowest dtype that float64 values are turned into."""

    narrowest: torch.dtype = torch.float64

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        from_shape_alone = "like" in func.__name__ or func.__name__.startswith("new_")
        if not from_shape_alone and any(tensor.dtype == torch.float64 for tensor in _inexact_tensors(args)):
            for tensor in _inexact_tensors(result):
                if tensor.numel() and torch.finfo(tensor.dtype).eps > torch.finfo(self.narrowest).eps:
                    self.narrowest = tensor.dtype
        return result


def jitter(tensor: torch.Tensor, eps: float, generator: torch.Generator) -> torch.Tensor:
    factor = torch.empty(tensor.shape, dtype=torch.float64, device=generator.device)
    return tensor.mul_(factor.uniform_(1 - eps / 2, 1 + eps / 2, generator=generator).to(tensor.device))


def _inexact_tensors(value: Any) -> list[torch.Tensor]:
    values = value if isinstance(value, tuple | list) else [value]
    tensors = (each for each in values if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]

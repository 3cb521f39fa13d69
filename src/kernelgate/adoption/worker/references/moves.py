"""Finds what a test's steps do to a tensor's elements, by taking those steps again on made-up values.

So a test's own helpers, and libraries such as einops, count as torch's operations do. It all happens on the host: on a
GPU, a made-up value that a step takes for an index would end the process.
"""

from collections.abc import Collection
from contextlib import suppress

import torch

from .tape import Value

# float32 holds every number up to this.
_MOST_ELEMENTS = 1 << 24


def can_be_tried(value: Value) -> bool:
    return 0 < value.shape.numel() <= _MOST_ELEMENTS


class Moves:
    """Follows the elements of `source`. Where they go must not depend on `varied` values."""

    def __init__(self, source: Value, varied: Collection[Value] = ()) -> None:
        self._numbers, self._noise = _made_up(source)
        self._numbered = _Trying({source: self._numbers.view(source.shape)}, varied)
        self._noisy = _Trying({source: self._noise.view(source.shape)}, varied)

    def into(self, value: Value) -> torch.Tensor | None:
        """Give the source's flat index for each element of a value, or -1 for a zero. None if it is no mere move."""
        if (numbers := self._numbered.flat(value)) is None or (noise := self._noisy.flat(value)) is None:
            return None
        places = (numbers.nan_to_num(0, 0, 0).long() - 1).clamp(-1, len(self._numbers) - 1)
        kept = numbers != 0
        at = places[kept]
        is_a_move = _are_close(numbers[kept], self._numbers[at], 0) and _are_close(noise[kept], self._noise[at], 0)
        return places if is_a_move else None


def only_scales(before: Value, after: Value) -> bool:
    """Whether each element of one value is that of another, times a factor that is not zero."""
    if before.shape != after.shape or not can_be_tried(before):
        return False
    noise = _made_up(before)[1]
    factors, scaled = (_Trying({before: it.view(before.shape)}).flat(after) for it in (torch.ones_like(noise), noise))
    if factors is None or scaled is None or not factors.all():
        return False
    return _are_close(scaled, factors * noise, 0.01)


def as_it_was(value: Value) -> torch.Tensor | None:
    """Work a value out again, flat, if no kernel had a part in it."""
    flat = _Trying({}).flat(value)
    return None if flat is None else flat.to(value.device, value.dtype, copy=True)


def _made_up(like: Value) -> tuple[torch.Tensor, torch.Tensor]:
    """Give the elements' numbers, from 1; and values in no order, which any 16-bit float holds, with a NaN."""
    numbers = torch.arange(1, like.shape.numel() + 1, dtype=torch.float64, device="cpu")
    return numbers, (numbers * 97 % 251 - 125).masked_fill(numbers == 2, torch.nan)


def _are_close(one: torch.Tensor, other: torch.Tensor, within: float) -> bool:
    return torch.allclose(one, other, rtol=within, atol=0, equal_nan=True)


class _Trying:
    """Works the test's values out again, with other tensors in the place of some."""

    def __init__(self, replaced: dict[Value, torch.Tensor], forbidden: Collection[Value] = ()) -> None:
        self._made, self._forbidden = dict(replaced), forbidden
        self._dtypes = {value.dtype: it.dtype for value, it in replaced.items()}

    def flat(self, value: Value) -> torch.Tensor | None:
        """Give None if the value needs a kernel or a forbidden one, or if a step refuses a made-up tensor."""
        with suppress(Exception), torch.no_grad(), torch.device("cpu"):
            return self._make(value).double().reshape(value.shape.numel())
        return None

    def _make(self, value: Value) -> torch.Tensor:
        if value in self._made:
            return self._made[value]
        if value.origin in self._forbidden or value.is_unexplained or (value.step and value.step.launches):
            raise LookupError
        may_be_made_up = self._dtypes and (value.is_from_a_kernel or value.dtype.is_floating_point)
        if value.kept is not None:
            self._made[value] = value.kept.cpu()
        elif may_be_made_up and value.origin is not value:  # a cast would round the numbers
            self._made[value] = self._make(value.origin).reshape(value.shape)
        elif value.step:
            given = {it: self._make(it) for it in value.step.inputs.values()}
            copies = {it: tensor.clone() for it, tensor in given.items()} if value.step.writes else given
            self._made[value] = value.step.replay(copies, self._dtypes)[value.place].cpu()
        return self._made[value]

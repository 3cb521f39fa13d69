"""Finds what a test sets beside a result, although it may slice, rearrange or scale the result first."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from ....harness.nested import leaves
from . import moves
from .tape import Comparison, Step, Tape, Value

# With less of a result, the base's kernel is the better judge, as it stands in for all of it.
_LEAST_SHARE = 0.5


@dataclass(frozen=True)
class Expected:
    """The tensors that one result is compared with."""

    values: list[Value]
    agrees: bool
    # For each element of the result, its place in those tensors laid end to end, or -1. None: one tensor, as it is.
    places: torch.Tensor | None = None

    @cached_property
    def share(self) -> float:
        """How much of the result is compared."""
        return 1.0 if self.places is None else (self.places >= 0).double().mean().item()

    def put_together(self, made: Mapping[Value, torch.Tensor]) -> torch.Tensor:
        if self.places is None:
            return made[self.values[0]]
        return torch.cat([made[it].to(self.places.device).reshape(-1) for it in self.values])[self.places]

    def compared_part(self, tensor: torch.Tensor) -> torch.Tensor:
        """Put zeros where the test does not look, as the kernel may leave anything there."""
        if self.places is None or self.share == 1 or tensor.shape != self.places.shape:
            return tensor
        return tensor.masked_fill(self.places.to(tensor.device) < 0, 0)


def as_a_whole(tape: Tape, result: Value) -> Iterator[Expected]:
    """Yield what the whole result is compared with, less any last casts. Tensors of its own size come first."""
    pairs = [it for it in _pairs(tape) if it.first is result and it.second is not result]
    for _, other, agrees, _ in sorted(pairs, key=lambda it: it.second.shape.numel() != result.shape.numel()):
        yield Expected([other], agrees and other.shape.numel() == result.shape.numel())


def in_pieces(
    tape: Tape, result: Value, varied: Collection[Value], is_usable: Callable[[Value], bool]
) -> Expected | None:
    """Gather the comparisons of a result's parts. Which elements they take must not depend on `varied` values."""
    pairs = [
        (one, other, agrees)
        for one, other, agrees, _ in (_pairs(tape) if moves.can_be_tried(result) else ())
        if other.dtype.is_floating_point == result.dtype.is_floating_point
        if one.shape.numel() == other.shape.numel() and is_usable(other)
    ]
    if not pairs:
        return None
    moved, places = moves.Moves(result, varied), torch.full([result.shape.numel()], -1, device="cpu")
    values, laid, all_agree = [], 0, True
    for one, other, agrees in pairs:
        if (at := moved.into(one)) is not None and len(new := ((at >= 0) & (places[at] < 0)).nonzero().view(-1)):
            places[at[new]] = laid + new
            values.append(other)
            laid, all_agree = laid + other.shape.numel(), all_agree and agrees
    expected = Expected(values, all_agree, places.view(result.shape).to(result.device))
    return expected if expected.share >= (1 if _cannot_be_masked(result) else _LEAST_SHARE) else None


def _cannot_be_masked(result: Value) -> bool:
    """Whether it is an argument, which is judged where it lies, or of a type that torch can hardly work with."""
    return isinstance(result.place, str) or (result.dtype.is_floating_point and result.dtype.itemsize == 1)


def _pairs(tape: Tape) -> Iterator[Comparison]:
    """Yield each comparison with a kernel's side first, less the last steps that are the same on both sides."""
    for first, second, agrees, is_explicit in tape.meant_comparisons:
        for one, other in ((first.origin, second.origin), (second.origin, first.origin)):
            if one.is_from_a_kernel:
                while before := _before_a_shared_step(one, other):
                    one, other = before
                yield Comparison(one, other, agrees, is_explicit)


def _before_a_shared_step(one: Value, other: Value) -> tuple[Value, Value] | None:
    """Undo a step that loses nothing, as dequantising does. On one side alone, it would compare a code with a value."""
    if not (one.step and other.step) or one.step.launches or one.step.identity != other.step.identity:
        return None
    names = [name for name, it in one.step.inputs.items() if it.is_from_a_kernel]
    if len(names) != 1 or names[0] not in other.step.inputs:
        return None
    ours, theirs = one.step.inputs[names[0]], other.step.inputs[names[0]]
    if ours.shape != theirs.shape or _other_arguments(one.step, names[0]) != _other_arguments(other.step, names[0]):
        return None
    is_a_view_of_bits = one.step.name == "view" and ours.dtype == theirs.dtype
    return (ours.origin, theirs.origin) if is_a_view_of_bits or moves.only_scales(ours, one) else None


def _other_arguments(step: Step, besides: str) -> list[object]:
    others = (leaf for name, leaf in leaves(step.arguments, "") if name != besides)
    return [leaf.origin if isinstance(leaf, Value) else repr(leaf) for leaf in others]

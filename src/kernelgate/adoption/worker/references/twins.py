"""Finds the values in a test that stand for an operator's inputs, so that a replay can put others in their place."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from . import moves
from .tape import Value


@dataclass(frozen=True)
class Twin:
    """A value that equals one input, or from which the test cut or rearranged some inputs."""

    names: list[str]
    # For each of its elements, the place in those inputs and then `rest`, laid end to end. None: it is the one input.
    places: torch.Tensor | None = None
    # Its own values, where the inputs do not hold all of them.
    rest: torch.Tensor | None = None
    # It equals several inputs, which were taken in turn.
    is_a_guess: bool = False

    def put_together(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        first = tensors[self.names[0]]
        if self.places is None:
            return first
        parts = [*(tensors[name] for name in self.names), *([] if self.rest is None else [self.rest])]
        return torch.cat([it.to(self.places.device, first.dtype).reshape(-1) for it in parts])[self.places]


class Twins:
    """Tells which inputs of a call a value stands for. `given` are the values of those inputs, by name."""

    def __init__(self, given: Mapping[str, Value]) -> None:
        self._given = given
        self._found: dict[Value, Twin | None] = {}
        self._sources = {name: _sources_of(it) for name, it in given.items() if it.dtype.is_floating_point}

    def of(self, value: Value) -> Twin | None:
        if value not in self._found:
            self._found[value] = self._equal(value) or self._rearranged(value.origin)
        return self._found[value]

    def _equal(self, value: Value) -> Twin | None:
        if copies := [name for name, given in self._given.items() if given.origin is value.origin]:
            return Twin(copies[:1])
        if not (equal := [name for name, given in self._given.items() if _is_equal(given, value)]):
            return None
        # Tests that seed each tensor alike give several inputs the same values.
        unlike = {
            name: (self._given[name].shape != value.shape, self._given[name].is_parameter != value.is_parameter)
            for name in equal
        }
        likeliest = [name for name in equal if unlike[name] == min(unlike.values())]
        others = (twin for other, twin in self._found.items() if twin and other.origin is not value.origin)
        taken = {name for twin in others for name in twin.names}
        is_a_guess = len({self._given[name].origin for name in likeliest}) > 1 and value.dtype.is_floating_point
        return Twin([min(likeliest, key=taken.__contains__)], is_a_guess=is_a_guess)

    def _rearranged(self, value: Value) -> Twin | None:
        """Take only inputs that repeat no element, since a check varies each element on its own."""
        candidates = [name for name, sources in self._sources.items() if value in sources]
        if not (candidates and value.dtype.is_floating_point and moves.can_be_tried(value)):
            return None
        moved, places = moves.Moves(value), torch.full([value.shape.numel()], -1, device="cpu")
        names, laid = [], 0
        for name in candidates:
            at = moved.into(self._given[name])
            if at is not None and (at >= 0).all() and (places[at] < 0).all() and len(at.unique()) == len(at):
                places[at] = torch.arange(laid, laid := laid + len(at), device=at.device)
                names.append(name)
        if laid == len(places):
            return Twin(names, places.to(value.device))
        if not names or (rest := moves.as_it_was(value)) is None:
            return None
        places = places.where(places >= 0, torch.arange(laid, laid + len(places), device="cpu"))
        return Twin(names, places.to(value.device), rest)


def _sources_of(value: Value) -> set[Value]:
    """Gather all that a value was worked out from, back to the results of kernels."""
    pending, found = [value], set()
    while pending:
        if (value := pending.pop().origin) not in found:
            found.add(value)
            pending += value.step.inputs.values() if value.step and not value.step.launches else ()
    return found


def _is_equal(one: Value, other: Value) -> bool:
    if not (one.digest and other.digest and one.digest.sample == other.digest.sample):
        return False
    if one.dtype == other.dtype:
        return one.digest.bits == other.digest.bits
    return one.dtype.is_floating_point == other.dtype.is_floating_point

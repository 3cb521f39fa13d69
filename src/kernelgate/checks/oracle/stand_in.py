"""Lets a kernel's own first call stand in for the reference that its operator lacks."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Self

import torch

from ...harness.blame import Raised
from ...harness.guards import Fills
from ...harness.inputs import Inputs
from ...harness.subject import Subject
from ..call import Call
from .observation import Observation, Tensors, identical
from .reference import Reference
from .rounding import Jitter


def reference_for(
    subject: Subject,
    inputs: Inputs,
    incoming: Tensors | None = None,
    variation: str = "",
    picks: Mapping[int, torch.Tensor] | None = None,
) -> Reference:
    return (Reference if subject.case.has_reference else _StandIn)(subject, inputs, incoming, variation, picks)


class _StandIn(Reference):
    """Nobody can look into a kernel's rounding, so each result is taken to be off by a step of its usual size."""

    def yardstick(self, *modes: AbstractContextManager[Any]) -> Observation:
        return self._first

    def truth(self, *modes: AbstractContextManager[Any]) -> Observation:
        return self._first

    def noisy(
        self,
        draw: int,
        eps: float,
        inputs_too: bool,
        *modes: AbstractContextManager[Any],
        fp8_reach: float = 0.0,
        keeps_ties: bool = False,
    ) -> Observation:
        jitter = Jitter(eps, self._generator(2 + draw), keeps_ties)
        if eps < self.eps:
            return self._first
        if eps == self.eps:
            return {
                name: _rounded(each, jitter) if _is_wide_float(each) else each for name, each in self._first.items()
            }
        # What a race does must not be taken for the response to a nudge.
        if not self._is_repeatable:
            return {}
        nudged = self._inputs.copy().with_data(
            lambda _, it: jitter.move(it) if _is_wide_float(it) and 0 not in it.stride() else it
        )
        return self._subject.unless_refused("nudged inputs", lambda: self._call(nudged, Fills())) or {}

    def with_incoming_shuffled(self, draw: int) -> Self:
        return self

    @cached_property
    def _first(self) -> Observation:
        try:
            return self._call(self._inputs, Fills())
        except Raised as raised:
            if raised.ends_the_case:
                raise
            return self._call(self._inputs, None)  # the guards may be what it cannot bear

    @cached_property
    def _is_repeatable(self) -> bool:
        again = self._subject.unless_refused("the same inputs", lambda: self._call(self._inputs, Fills())) or {}
        return all(identical(tensor, again.get(name)) for name, tensor in self._first.items())

    def _call(self, inputs: Inputs, fills: Fills | None) -> Observation:
        self._subject.reseed()
        call = Call(self._subject, inputs, self.incoming, fills).forward()
        self._draw_incoming(call.outputs)
        return call.backward().finish().seen


def _is_wide_float(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def _rounded(tensor: Any, jitter: Jitter) -> torch.Tensor:
    values: torch.Tensor = tensor.double()
    size = values.abs().nan_to_num(0, 0)
    # The median, since a mask's huge values say nothing of the others' rounding.
    size = size + size[size > 0].median().nan_to_num()
    return values + jitter.move(size.clone()) - size

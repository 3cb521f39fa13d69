"""An operator's own way to judge a tensor."""

import torch

from ...harness.blame import acting
from ...harness.inputs import Inputs
from ...harness.subject import Subject


class Comparer:
    def __init__(self, subject: Subject, inputs: Inputs) -> None:
        path = subject.operator.comparer
        self._compare = subject.load("comparer", "comparer", path) if path else None
        self._inputs = inputs

    def objection(self, name: str, actual: torch.Tensor, expected: torch.Tensor | None) -> str | None:
        """Say why the comparer refuses a tensor. Empty if it accepts it; None if it leaves it to the usual rule."""
        if self._compare is None:
            return None
        with acting("comparer"), torch.no_grad():
            try:
                said = self._compare(name=name, actual=actual, expected=expected, inputs=self._inputs.as_made)
            except AssertionError as error:
                return f"{name}: {error}".removesuffix(": ")
            if said is NotImplemented:
                return None
            if isinstance(said, str):
                raise TypeError(f"it must return True, False or NotImplemented, or assert; it returned {said!r}")
            return "" if said is None or said else name

"""Calls the function that an operator names as its `comparer`, to judge a tensor in its own way."""

import torch

from ...harness.blame import running_code_of
from ...harness.inputs import Inputs
from ...harness.subject import Subject


class Comparer:
    """An operator's own comparison function, bound to one set of inputs. Creating it imports that function."""

    def __init__(self, subject: Subject, inputs: Inputs) -> None:
        path = subject.operator.comparer
        self._function = subject.load("comparer", "comparer", path) if path else None
        self._inputs = inputs

    def find_objection(self, name: str, actual: torch.Tensor, expected: torch.Tensor | None) -> str | None:
        """Return why the operator's comparison function refuses a tensor, or "" if it accepts the tensor.

        Return None if there is no such function, or it leaves this tensor to the usual limits.
        """
        if self._function is None:
            return None
        with running_code_of("comparer"), torch.no_grad():
            try:
                returned = self._function(name=name, actual=actual, expected=expected, inputs=self._inputs.as_made)
            except AssertionError as error:
                return f"{name}: {error}".removesuffix(": ")
            if returned is NotImplemented:
                return None
            if isinstance(returned, str):
                raise TypeError(f"it must return True, False or NotImplemented, or assert; it returned {returned!r}")
            return "" if returned is None or returned else name

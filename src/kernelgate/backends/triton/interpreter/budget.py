"""Gives up a test that is too large for the interpreter.

Its work is counted and not timed, so that a gate's two sides, and any two machines, give up the same tests.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest.mock import patch

from ....harness.blame import TooLarge
from .journal import log

# About what each value costs that a kernel works out, and what each of its elements adds.
_SECONDS_A_VALUE, _SECONDS_AN_ELEMENT = 2e-5, 3e-9
# The largest tensor that is worth making, for each second of the budget. References on the host are slow too.
_ELEMENTS_A_SECOND = 1 << 19
# After so long, a launch's first programs are taken to stand for the rest.
_SECONDS_BEFORE_EXTRAPOLATING = 0.2


@dataclass
class Budget:
    seconds: float
    spent: float = 0.0
    # Why it was not enough. It is kept as well as raised, since a test may catch the exception.
    refusal: str = ""

    def refuse(self, why: str) -> NoReturn:
        self.refusal = f"it is too large for Triton's interpreter: {why}; use a GPU, or a longer --timeout"
        raise TooLarge(self.refusal)


_open: list[Budget] = []


def allocate(elements: int) -> None:
    """Refuse a tensor that is too large for the budget that is open, if one is."""
    if _open and elements > _open[-1].seconds * _ELEMENTS_A_SECOND:
        _open[-1].refuse(f"it makes a tensor of {elements:,} elements")


@contextmanager
def limited_to(seconds: float) -> Iterator[Budget]:
    """Raise TooLarge once the interpreted launches inside have used the budget up, or one of them is bound to."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    budget, load, make_value = Budget(seconds), InterpreterBuilder.create_masked_load, TensorHandle.__init__
    launch, spent_before = -1, 0.0

    def counted_value(handle: Any, *args: Any, **kwargs: Any) -> None:
        make_value(handle, *args, **kwargs)
        budget.spent += _SECONDS_A_VALUE + getattr(handle.data, "size", 1) * _SECONDS_AN_ELEMENT

    def load_within_the_budget(builder: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal launch, spent_before
        if launch != log.launches:
            launch, spent_before = log.launches, budget.spent
        in_this_launch = budget.spent - spent_before
        if in_this_launch > _SECONDS_BEFORE_EXTRAPOLATING:
            in_this_launch /= _share_begun(builder)
        if spent_before + in_this_launch > seconds:
            budget.refuse(f"its kernels would take over {seconds:g} s")
        return load(builder, *args, **kwargs)

    _open.append(budget)
    try:
        with (
            patch.object(InterpreterBuilder, "create_masked_load", load_within_the_budget),
            patch.object(TensorHandle, "__init__", counted_value),
        ):
            yield budget
    finally:
        _open.pop()


def _share_begun(builder: Any) -> float:
    """Give the share of a launch's programs that have begun. The last axis of the grid turns fastest."""
    begun = 0
    for index, size in zip(builder.grid_idx, builder.grid_dim, strict=True):
        begun = begun * size + index
    return (begun + 1) / math.prod(builder.grid_dim)

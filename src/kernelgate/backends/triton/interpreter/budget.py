"""Stops a test that is too large for Triton's interpreter.

The test's work is counted and not timed, so that a gate's two sides, and any two machines, stop the same tests.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from ....harness.blame import TooLarge
from ....patching import patched
from ..guard import internal
from . import accesses
from .activity import log

# The estimated cost of each value that a kernel computes, and what each element of the value adds.
_SECONDS_PER_VALUE = 2e-5
_SECONDS_PER_ELEMENT = 3e-9
# The largest tensor that is worth making, for each second of the budget. References on the host are slow too.
_ELEMENTS_PER_SECOND = 1 << 19
# After so long, a launch's first programs are taken to stand for the rest.
_SECONDS_BEFORE_EXTRAPOLATING = 0.2


@dataclass
class InterpreterBudget:
    """The estimated seconds that a test may spend in the interpreter, and those that it has spent."""

    seconds: float
    spent: float = 0.0
    # Why the budget was not enough. This is kept as well as raised, since a test may catch the exception.
    refusal: str = ""
    # The number of the launch that is under way, and what had been spent at its first load.
    _launch: int = -1
    _spent_before_launch: float = 0.0

    def raise_too_large(self, why: str) -> NoReturn:
        """Raise TooLarge with this reason, and keep the message in case the test catches the exception."""
        self.refusal = f"it is too large for Triton's interpreter: {why}; use a GPU, or a longer --timeout"
        raise TooLarge(self.refusal)

    def check_before_load(self, access: accesses.Access) -> None:
        """Raise TooLarge if the test's estimated time in Triton's interpreter exceeds its limit, or is on course to.

        This is called before each memory access of a kernel, and acts only on loads. A launch's total time is
        extrapolated from the part of its grid that has run.
        """
        if access.kind is not accesses.AccessKind.LOAD:
            return
        if self._launch != log.launches:
            self._launch, self._spent_before_launch = log.launches, self.spent
        launch_seconds = self.spent - self._spent_before_launch
        if launch_seconds > _SECONDS_BEFORE_EXTRAPOLATING:
            launch_seconds /= _fraction_of_programs_begun(access.builder)
        if self._spent_before_launch + launch_seconds > self.seconds:
            self.raise_too_large(f"its kernels would take over {self.seconds:g} s")


# One for each open `limited_to` block, the innermost last.
_open_budgets: list[InterpreterBudget] = []


def check_allocation(elements: int) -> None:
    """Raise TooLarge if a tensor with this many elements is too big to interpret within the current time limit.

    Outside a `limited_to` block there is no limit.
    """
    if _open_budgets and elements > _open_budgets[-1].seconds * _ELEMENTS_PER_SECOND:
        _open_budgets[-1].raise_too_large(f"it makes a tensor of {elements:,} elements")


@contextmanager
def limited_to(seconds: float) -> Iterator[InterpreterBudget]:
    """Limit the block's work in Triton's interpreter to an estimated `seconds`, and yield the budget that tracks it.

    TooLarge is raised once the limit is passed, or a launch is on course to pass it. The time is estimated from the
    values that kernels compute, so that it is the same on every machine.
    """
    handle_class = internal("runtime.interpreter:TensorHandle")
    original_init = handle_class.__init__
    budget = InterpreterBudget(seconds)

    def init_and_charge(handle: Any, *args: Any, **kwargs: Any) -> None:
        """Initialise a tensor of Triton's interpreter, and add the estimated time of computing it to the time spent."""
        original_init(handle, *args, **kwargs)
        budget.spent += _SECONDS_PER_VALUE + getattr(handle.data, "size", 1) * _SECONDS_PER_ELEMENT

    _open_budgets.append(budget)
    try:
        with accesses.subscribed(budget.check_before_load), patched(handle_class, __init__=init_and_charge):
            yield budget
    finally:
        _open_budgets.pop()


def _fraction_of_programs_begun(builder: Any) -> float:
    """Return the fraction of a launch's grid that Triton's interpreter has run, counting the running program.

    `builder` is the interpreter's object that holds the grid's size and current index. The last axis varies fastest.
    """
    begun = 0
    for index, size in zip(builder.grid_idx, builder.grid_dim, strict=True):
        begun = begun * size + index
    return (begun + 1) / math.prod(builder.grid_dim)

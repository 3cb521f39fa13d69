"""Lets a wrapper make its launches for another GPU without the interpreter running them, or running only what it can.

Only the launches are wanted, so their results matter only if the wrapper reads them, as with `count.item()`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ...harness.blame import TimeLimitExceeded, describe_exception
from ...harness.torch_internals import TorchDispatchMode, tree_leaves
from ...patching import patched
from .guard import internal
from .interpreter import budget, log

# The tags of torch's operations whose result on the host, or whose result's shape, depends on a tensor's values.
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class ValuesNeeded(BaseException):
    """Leaves a wrapper, past any `except Exception`, as it reads values that a launch may have failed to write."""


@dataclass
class InterpretingLimit:
    """The state of an `interpreting_at_most` block."""

    seconds_left: float
    # Why a launch was not run. No later one is run either, as it might follow addresses that were never written.
    why_skipped: str = ""


@contextmanager
def interpreting_at_most(seconds: float) -> Iterator[InterpretingLimit]:
    """Interpret the block's launches for an estimated `seconds`. From the first that cannot be run, run none."""
    executor_class = internal("runtime.interpreter:GridExecutor")
    original_call = executor_class.__call__
    dry_run = InterpretingLimit(seconds)

    def run_if_possible(executor: Any, *args: Any, **kwargs: Any) -> None:
        """Interpret one launch, or note why it is left out. Whether it is faulty is for the compiler to say."""
        if dry_run.why_skipped:
            return
        name = executor.fn.__name__
        if dry_run.seconds_left <= 0:
            dry_run.why_skipped = f"there was no time to interpret {name}"
            return
        try:
            with budget.limited_to(dry_run.seconds_left) as allowance:
                original_call(executor, *args, **kwargs)
            dry_run.seconds_left -= allowance.spent
        except TimeLimitExceeded:
            raise
        except Exception as error:
            why = log.unsupported_reason or allowance.refusal or describe_exception(error)
            dry_run.why_skipped = f"{name} could not be interpreted ({why})"
            log.unsupported_reason = None

    with patched(executor_class, __call__=run_if_possible):
        yield dry_run


@contextmanager
def stopping_at_reads(dry_run: InterpretingLimit) -> Iterator[None]:
    """Raise ValuesNeeded if the block reads any tensor's values on the host after a launch was left out."""

    def stop_if_unwritten() -> None:
        """Raise ValuesNeeded if a launch was left out."""
        if dry_run.why_skipped:
            raise ValuesNeeded

    def guard(method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method of tensors that reads their values without passing through torch's dispatcher."""

        @functools.wraps(method)
        def read(*args: Any, **kwargs: Any) -> Any:
            """Call the method, unless a launch was left out."""
            stop_if_unwritten()
            return method(*args, **kwargs)

        return read

    methods = {name: guard(getattr(torch.Tensor, name)) for name in ("tolist", "numpy")}
    with patched(torch.Tensor, **methods), _ReadWatcher(stop_if_unwritten):
        yield


class _ReadWatcher(TorchDispatchMode):
    """A dispatch mode that calls `before_read` ahead of each operation that reads values on the host."""

    supports_higher_order_operators = True

    def __init__(self, before_read: Callable[[], None]) -> None:
        super().__init__()
        self._before_read = before_read

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Run an operation, after announcing it if it reads values."""
        if _reads_values(func, args):
            self._before_read()
        return func(*args, **(kwargs or {}))


def _reads_values(operation: Any, args: Sequence[Any]) -> bool:
    """Return whether the host learns something of its tensors' values from a torch operation."""
    if operation is torch.ops.aten.index.Tensor:  # only a mask makes the result's shape depend on values
        return any(getattr(index, "dtype", None) == torch.bool for index in tree_leaves(args[1]))
    return not _READING_TAGS.isdisjoint(getattr(operation, "tags", ()))

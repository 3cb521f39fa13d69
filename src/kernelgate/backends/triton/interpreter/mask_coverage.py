"""Reports which values the masks and the `tl.where` conditions of interpreted kernels take, for coverage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ....patching import patched
from ..guard import internal
from . import accesses


@contextmanager
def watching_masks(report: Callable[[str], None]) -> Iterator[None]:
    """Inside the block, report which ways the masks and `tl.where` conditions of interpreted kernels go, for coverage.

    `report` is called with "mask false" when a memory access masks off any element, and with "where true" or "where
    false" when any element of a `tl.where`'s condition has that value.
    """
    builder_class = internal("runtime.interpreter:InterpreterBuilder")
    original_select = builder_class.create_select

    def report_masked_access(access: accesses.Access) -> None:
        """Report "mask false" if any element of a memory access is masked off."""
        if access.mask is not None and (access.mask.data == 0).any():
            report("mask false")

    def report_and_select(builder: Any, condition: Any, *args: Any, **kwargs: Any) -> Any:
        """Report which values the condition of a `tl.where` takes, and then compute the `tl.where`."""
        if (condition.data == 1).any():
            report("where true")
        if (condition.data == 0).any():
            report("where false")
        return original_select(builder, condition, *args, **kwargs)

    with accesses.subscribed(report_masked_access), patched(builder_class, create_select=report_and_select):
        yield

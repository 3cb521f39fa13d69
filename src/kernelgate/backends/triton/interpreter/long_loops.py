"""Makes an interpreted kernel run only the first two iterations of each loop, and the last.

What the loop adds to an index or a pointer in each iteration, as in `offsets += BLOCK`, is added for all the skipped
iterations at once. The last iteration then has the addresses that it would have in a full run.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....patching import patched
from ..guard import internal
from . import language
from .overflows import find_kernel_frame

_ADDITIONS = ("create_add", "create_sub", "create_addptr")


@dataclass
class _Loop:
    """A loop that is in its first or second iteration."""

    iterations: int
    is_second_iteration: bool = False
    # What each addition gave in the first iteration, by its function's code and its place there.
    first_sums: dict[tuple[Any, int], Any] = field(default_factory=dict)


@contextmanager
def skipping_iterations() -> Iterator[None]:
    """Inside the block, make the `for` loops of interpreted kernels leap from their second iteration to their last."""
    interpreter = internal("runtime.interpreter")
    builder_class = interpreter.InterpreterBuilder
    # The loops that are under way, the innermost last. A loop in its last iteration, or a short one, has None.
    loops: list[_Loop | None] = []

    def pick_iterations(indices: range) -> Iterator[int]:
        """Yield the indices of a loop that are to be run."""
        loop = _Loop(len(indices)) if len(indices) > 3 else None
        loops.append(loop)
        try:
            if not loop:
                yield from indices
                return
            yield indices[0]
            loop.is_second_iteration = True
            yield indices[1]
            loops[-1] = None
            yield indices[-1]
        finally:
            loops.pop()

    def with_leap(add: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an addition of the builder so that one which accumulates makes up for the skipped iterations."""

        def add_or_leap(builder: Any, total: Any, step: Any) -> Any:
            """Add `step` to `total`, once for each skipped iteration too if `total` is this addition's last result."""
            loop = loops[-1] if loops else None
            if not loop:
                return add(builder, total, step)
            frame = find_kernel_frame()
            place = (frame.f_code, frame.f_lasti)
            if not loop.is_second_iteration:
                loop.first_sums[place] = add(builder, total, step)
                return loop.first_sums[place]
            if place in loop.first_sums and loop.first_sums[place] is total:
                wide = interpreter.tl.int64
                step = interpreter.TensorHandle(step.data.astype(np.int64) * (loop.iterations - 2), wide)
                if not total.dtype.is_ptr():
                    step = builder.cast_impl(step, total.dtype)
            return add(builder, total, step)

        return add_or_leap

    with ExitStack() as patches:
        patches.enter_context(patched(language, pick_iterations=pick_iterations))
        for name in _ADDITIONS:
            patches.enter_context(patched(builder_class, **{name: with_leap(getattr(builder_class, name))}))
        yield

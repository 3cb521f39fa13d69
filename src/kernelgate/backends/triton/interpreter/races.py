"""Exposes races by running a launch's programs in a way that a GPU may, and the interpreter never does.

They run last to first, and none sees another's plain stores before the launch ends. An atomic operation publishes the
stores that its program made before it, so locks and counters work. Only a kernel with a race gives another answer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ....patching import patched
from ..guard import internal
from . import accesses
from .accesses import Access, AccessKind

# A program that makes this many atomic operations is waiting for one that, in this order, has yet to run.
_MAX_POLLS = 2000


@dataclass
class _UndoableStore:
    """A store, with the values that it overwrote."""

    addresses: np.ndarray
    mask: np.ndarray
    before: np.ndarray
    after: np.ndarray


class StoreIsolation:
    """Hides each program's plain stores from the other programs of its launch."""

    def __init__(self, memory: Any) -> None:
        # The interpreter's native module, which loads from and stores to raw addresses.
        self._memory = memory
        # Whether a program waited for another, so that the launch could not be run in this way.
        self.gave_up = False
        self._polls = 0
        self._stores_of_program: list[_UndoableStore] = []
        self._hidden_stores: list[_UndoableStore] = []

    def on_access(self, access: Access) -> None:
        """Track a kernel's memory access, to hide each program instance's stores from the others and so expose races.

        A store is recorded so that it can be undone. An atomic makes its program's earlier stores visible to all. A
        volatile load aborts the launch with TimeoutError, since it polls for another program's store.
        """
        if access.kind is AccessKind.STORE:
            self._remember_store(access.pointers.data, access.values.data, access.mask.data)
        elif access.kind is AccessKind.ATOMIC:
            self._publish_stores()
        elif access.is_volatile:  # such a load polls for another program's plain store
            self._give_up()

    def end_program(self) -> None:
        """Roll back the stores of the program instance that just ended, so that later instances cannot see them.

        They are kept, to be written again when the launch ends. Stores that an atomic operation followed stay in
        memory.
        """
        for store in reversed(self._stores_of_program):
            self._memory.store(store.addresses, store.before, store.mask)
        self._hidden_stores += self._stores_of_program
        self._stores_of_program = []
        self._polls = 0

    def end_launch(self) -> None:
        """Finish a kernel launch by redoing the stores that were rolled back to hide them from other programs."""
        self.end_program()
        for store in self._hidden_stores:
            self._memory.store(store.addresses, store.after, store.mask)
        self._hidden_stores = []

    def _remember_store(self, addresses: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
        """Record a store that is about to be made, with the values that it will overwrite."""
        before = self._memory.load(addresses, mask, np.zeros_like(values), values.dtype)
        self._stores_of_program.append(_UndoableStore(addresses.copy(), mask.copy(), before, values.copy()))

    def _publish_stores(self) -> None:
        """Keep the running program instance's stores so far from being rolled back, so that the others see them.

        This is called at each atomic operation. After so many that the program seems to spin on a lock, it raises
        TimeoutError.
        """
        self._stores_of_program = []
        self._polls += 1
        if self._polls > _MAX_POLLS:
            self._give_up()

    def _give_up(self) -> NoReturn:
        """Set `gave_up` and abort the launch with TimeoutError, because one program waits for another."""
        self.gave_up = True
        raise TimeoutError("a program waits for another")


@contextmanager
def simultaneous_programs() -> Iterator[StoreIsolation]:
    """Inside the block, make Triton's interpreter expose races between a kernel's program instances.

    The programs run last to first, and none sees another's stores unless an atomic operation followed them. Yield an
    object whose `gave_up` says that a launch was aborted because one program waited for another.
    """
    interpreter = internal("runtime.interpreter")
    builder_class, executor_class = interpreter.InterpreterBuilder, interpreter.GridExecutor
    original_set_index, original_restore = builder_class.set_grid_idx, executor_class._restore_args_dev
    schedule = StoreIsolation(interpreter._interpreter)

    def begin_mirrored_program(builder: Any, *index: int) -> None:
        """Replace the interpreter's `set_grid_idx`, so that a launch's program instances run in reverse order.

        The previous program's stores are hidden first. Each coordinate `i` of `index` then becomes `size - 1 - i`.
        """
        schedule.end_program()
        mirrored = [size - 1 - position for position, size in zip(index, builder.grid_dim, strict=True)]
        original_set_index(builder, *mirrored)

    def end_launch_and_restore(*arguments: Any) -> None:
        """At a launch's end, write the stores hidden from other programs, then copy results to the arguments."""
        schedule.end_launch()
        original_restore(*arguments)

    with (
        accesses.subscribed(schedule.on_access),
        patched(builder_class, set_grid_idx=begin_mirrored_program),
        patched(executor_class, _restore_args_dev=end_launch_and_restore),
    ):
        yield schedule

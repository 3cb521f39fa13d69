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
        """Remember a store so that it can be undone, publish stores at an atomic, and give up at a volatile load."""
        if access.kind is AccessKind.STORE:
            self._remember_store(access.pointers.data, access.values.data, access.mask.data)
        elif access.kind is AccessKind.ATOMIC:
            self._publish_stores()
        elif access.is_volatile:  # such a load polls for another program's plain store
            self._give_up()

    def end_program(self) -> None:
        """Undo the unpublished stores of the program that just ran, and keep them for the end of the launch."""
        for store in reversed(self._stores_of_program):
            self._memory.store(store.addresses, store.before, store.mask)
        self._hidden_stores += self._stores_of_program
        self._stores_of_program = []
        self._polls = 0

    def end_launch(self) -> None:
        """Write to memory all the stores that were hidden during the launch."""
        self.end_program()
        for store in self._hidden_stores:
            self._memory.store(store.addresses, store.after, store.mask)
        self._hidden_stores = []

    def _remember_store(self, addresses: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
        """Record a store that is about to be made, with the values that it will overwrite."""
        before = self._memory.load(addresses, mask, np.zeros_like(values), values.dtype)
        self._stores_of_program.append(_UndoableStore(addresses.copy(), mask.copy(), before, values.copy()))

    def _publish_stores(self) -> None:
        """Leave the running program's stores so far visible to all. Give up if the program seems to spin on a lock."""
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
    """Inside the block, interpret each launch's programs last to first, each blind to the others' plain stores."""
    interpreter = internal("runtime.interpreter")
    builder_class, executor_class = interpreter.InterpreterBuilder, interpreter.GridExecutor
    original_set_index, original_restore = builder_class.set_grid_idx, executor_class._restore_args_dev
    schedule = StoreIsolation(interpreter._interpreter)

    def begin_mirrored_program(builder: Any, *index: int) -> None:
        """End the previous program, and begin the one at the mirror image of this grid index."""
        schedule.end_program()
        mirrored = [size - 1 - position for position, size in zip(index, builder.grid_dim, strict=True)]
        original_set_index(builder, *mirrored)

    def end_launch_and_restore(*arguments: Any) -> None:
        """Write the hidden stores to memory, before the interpreter copies a launch's results back."""
        schedule.end_launch()
        original_restore(*arguments)

    with (
        accesses.subscribed(schedule.on_access),
        patched(builder_class, set_grid_idx=begin_mirrored_program),
        patched(executor_class, _restore_args_dev=end_launch_and_restore),
    ):
        yield schedule

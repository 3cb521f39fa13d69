"""Runs a launch's programs in a way that a GPU may, and the interpreter never does.

They run last to first, and none sees another's plain stores before the launch ends. An atomic operation publishes the
stores that its program made before it, so locks and counters work. Only a kernel with a race gives another answer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np

# A program that polls this often is waiting for one that, in this order, has yet to run.
_MOST_POLLS = 2000


@dataclass
class _Store:
    addresses: np.ndarray
    mask: np.ndarray
    before: np.ndarray
    after: np.ndarray


@dataclass
class Schedule:
    most_programs: int = 0
    gave_up: bool = False
    _polls: int = 0
    _own: list[_Store] = field(default_factory=list)
    _withheld: list[_Store] = field(default_factory=list)

    def end_program(self, memory: Any) -> None:
        for store in reversed(self._own):
            memory.store(store.addresses, store.before, store.mask)
        self._withheld += self._own
        self._own, self._polls = [], 0

    def end_launch(self, memory: Any) -> None:
        self.end_program(memory)
        for store in self._withheld:
            memory.store(store.addresses, store.after, store.mask)
        self._withheld = []

    def note_store(self, memory: Any, addresses: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
        before = memory.load(addresses, mask, np.zeros_like(values), values.dtype)
        self._own.append(_Store(addresses.copy(), mask.copy(), before, values.copy()))

    def synchronise(self) -> None:
        self._own, self._polls = [], self._polls + 1
        if self._polls > _MOST_POLLS:
            self.give_up()

    def give_up(self) -> None:
        self.gave_up = True
        raise TimeoutError("a program waits for another")


@contextmanager
def simultaneous_programs() -> Iterator[Schedule]:
    from triton.runtime import interpreter

    schedule, memory, builder = Schedule(), interpreter._interpreter, interpreter.InterpreterBuilder
    original = dict(vars(builder))
    restore_arguments = interpreter.GridExecutor._restore_args_dev

    def set_grid_idx(self: Any, *index: int) -> None:
        schedule.end_program(memory)
        schedule.most_programs = max(schedule.most_programs, int(np.prod(self.grid_dim)))
        original["set_grid_idx"](self, *(size - 1 - at for at, size in zip(index, self.grid_dim, strict=True)))

    def create_masked_store(self: Any, pointers: Any, value: Any, mask: Any, *others: Any) -> Any:
        schedule.note_store(memory, pointers.data, value.data, mask.data)
        return original["create_masked_store"](self, pointers, value, mask, *others)

    def create_masked_load(self: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("is_volatile", arguments[-1]):  # a volatile load polls for another program's plain store
            schedule.give_up()
        return original["create_masked_load"](self, *arguments, **options)

    def atomic(name: str) -> Any:
        def operation(*arguments: Any) -> Any:
            schedule.synchronise()
            return original[name](*arguments)

        return operation

    def end_launch(*arguments: Any) -> None:
        schedule.end_launch(memory)
        restore_arguments(*arguments)

    replacements = {name: atomic(name) for name in ("create_atomic_cas", "create_atomic_rmw")}
    replacements |= {each.__name__: each for each in (set_grid_idx, create_masked_store, create_masked_load)}
    with (
        patch.multiple(builder, **replacements),
        patch.object(interpreter.GridExecutor, "_restore_args_dev", end_launch),
    ):
        yield schedule

"""Keeps the worker processes of one device. It never touches CUDA, so it outlives whatever a kernel does."""

import threading
from collections.abc import Mapping
from typing import Protocol

from ..records.run import Environment
from ..records.task import Launch, Reply, Task
from .process import KilledAtStart, Limits, WorkerProcess
from .spawning import Spawner


class Seat(Protocol):
    """One device. Each slot has a process for each launch, and runs one task at a time."""

    node: str
    slots: int

    def start(self, slot: int, launch: Launch) -> Environment: ...

    def run(self, slot: int, launch: Launch, task: Task, limits: Limits) -> Reply: ...

    def stop(self, from_slot: int) -> None: ...

    def close(self) -> None: ...


class Supervisor:
    def __init__(self, variables: Mapping[str, str]) -> None:
        """`variables` are set for the worker processes."""
        self._spawner = Spawner(variables)
        self._processes: dict[tuple[int, Launch], WorkerProcess] = {}
        self._turns: dict[int, threading.Lock] = {}

    def start(self, slot: int, launch: Launch) -> Environment:
        return self._process(slot, launch).environment

    def run(self, slot: int, launch: Launch, task: Task, limits: Limits) -> Reply:
        with self._turns.setdefault(slot, threading.Lock()):
            return self._process(slot, launch).run(task, limits)

    def stop(self, from_slot: int) -> None:
        for key in list(self._processes):
            if key[0] >= from_slot:
                self._processes.pop(key).stop()

    def close(self) -> None:
        self.stop(from_slot=0)
        self._spawner.close()

    def _process(self, slot: int, launch: Launch) -> WorkerProcess:
        process = self._processes.get((slot, launch))
        if process is None or not process.alive:
            if process:
                process.stop()
            try:
                process = WorkerProcess(launch, self._spawner)
            except KilledAtStart:
                process = WorkerProcess(launch, self._spawner)
            self._processes[slot, launch] = process
        return process

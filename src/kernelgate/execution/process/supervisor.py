"""Keeps the worker processes of one device. It never touches the device, so it outlives whatever a kernel does."""

import threading
from collections.abc import Mapping
from typing import Protocol

from ...records.requests import Answer, Reply, Request, WorkerSpec, again_without
from ...records.run import Environment
from .spawning import Spawner
from .worker_process import Limits, WorkerProcess


class DeviceLease(Protocol):
    """One device. Each slot has a process for each spec, which runs one request at a time."""

    node: str
    slots: int

    def start(self, slot: int, spec: WorkerSpec) -> Environment: ...

    def run(self, slot: int, spec: WorkerSpec, request: Request[Answer], limits: Limits) -> Reply[Answer]: ...

    def stop(self, from_slot: int) -> None: ...

    def close(self) -> None: ...


class Supervisor:
    def __init__(self, variables: Mapping[str, str]) -> None:
        """Begin without any worker. `variables` will be set for each."""
        self._spawner = Spawner(variables)
        self._processes: dict[tuple[int, WorkerSpec], WorkerProcess] = {}
        self._starting: dict[tuple[int, WorkerSpec], threading.Lock] = {}
        self._turns: dict[tuple[int, WorkerSpec], threading.Lock] = {}

    def start(self, slot: int, spec: WorkerSpec) -> Environment:
        return self._process(slot, spec).environment

    def run(self, slot: int, spec: WorkerSpec, request: Request[Answer], limits: Limits) -> Reply[Answer]:
        with self._turns.setdefault((slot, spec), threading.Lock()):
            reply = self._process(slot, spec).run(request, limits)
        again = again_without(request, reply)
        return self.run(slot, spec, again, limits) if again else reply

    def stop(self, from_slot: int) -> None:
        ending = [self._processes.pop(key) for key in list(self._processes) if key[0] >= from_slot]
        for process in ending:  # all first, as each takes a while to let go of its GPU
            process.kill()
        for process in ending:
            process.stop()

    def close(self) -> None:
        self.stop(from_slot=0)
        self._spawner.close()

    def _process(self, slot: int, spec: WorkerSpec) -> WorkerProcess:
        with self._starting.setdefault((slot, spec), threading.Lock()):
            process = self._processes.get((slot, spec))
            if process is None or not process.alive:
                if process:
                    process.stop()
                process = self._processes[slot, spec] = WorkerProcess(spec, self._spawner)
            return process

"""Leases the cluster's devices, each through a Ray actor that is a `Supervisor`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import InfrastructureError
from ..records.case import Device
from ..records.run import Environment
from ..records.task import Launch, Reply, Task
from .supervisor import Supervisor

_MOST_SLOTS = 16
_LEASE_SECONDS = 120
_GRACE_SECONDS = 15


class RaySeat:
    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def start(self, slot: int, launch: Launch) -> Environment:
        return _await(self.actor.start.remote(slot, launch))

    def run(self, slot: int, launch: Launch, task: Task, timeout: float) -> Reply:
        return _await(self.actor.run.remote(slot, launch, task, timeout))

    def stop(self, from_slot: int) -> None:
        _await(self.actor.stop.remote(from_slot))

    def close(self) -> None:
        _await(self.actor.close.remote())


def lease(
    wanted: Device | None, workers: int | None, variables: Mapping[str, str]
) -> tuple[Device, list[tuple[RaySeat, int]]]:
    """The kind of device found, and each seat with its number of slots."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    has_gpu = any(node["Resources"].get("GPU", 0) >= 1 for node in nodes)
    if wanted == "cuda" and not has_gpu:  # Ray itself would wait for ever
        raise InfrastructureError("--device cuda: Ray finds no GPU; use --device cpu to go without")
    device: Device = wanted or ("cuda" if has_gpu else "cpu")
    places = _gpu_places(nodes) if device == "cuda" else _cpu_places(nodes)
    if workers:
        places = places[:workers]
        places = [(node, len(range(index, workers, len(places)))) for index, (node, _) in enumerate(places)]

    actor_class = ray.remote(Supervisor)
    seats = [
        RaySeat(
            actor_class.options(
                num_gpus=int(device == "cuda"),
                num_cpus=0,
                max_concurrency=slots + 2,  # a base revision's process, and a call to stop
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            ).remote(variables)
        )
        for node, slots in places
    ]
    granted = _granted(seats)
    return device, [(seat, slots) for seat, (_, slots) in zip(seats, places, strict=True) if seat in granted]


def _gpu_places(nodes: list[Any]) -> list[tuple[Any, int]]:
    """One for each GPU of the most plentiful model, since a run has one baseline."""

    def model(node: Any) -> str:
        return next((name for name in node["Resources"] if name.startswith("accelerator_type:")), "")

    gpus = [node for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
    [(commonest, _)] = Counter(map(model, gpus)).most_common(1)
    return [(node, _slots(node, node["Resources"]["GPU"])) for node in gpus if model(node) == commonest]


def _cpu_places(nodes: list[Any]) -> list[tuple[Any, int]]:
    return [(node, _slots(node, 1)) for node in [each for each in nodes if each["Resources"].get("CPU")] or nodes]


def _slots(node: Any, seats: float) -> int:
    return min(max(int(node["Resources"].get("CPU", 1) / seats), 1), _MOST_SLOTS)


def _granted(seats: list[RaySeat]) -> list[RaySeat]:
    """Devices that other jobs hold are done without, as long as one is free."""
    answers = {seat.actor.stop.remote(0): seat for seat in seats}
    if not ray.wait(list(answers), timeout=_LEASE_SECONDS)[0]:
        raise InfrastructureError(f"no device of the cluster came free within {_LEASE_SECONDS} s")
    ready, waiting = ray.wait(list(answers), num_returns=len(answers), timeout=_GRACE_SECONDS)
    for answer in waiting:
        ray.kill(answers[answer].actor)
    for answer in ready:
        _await(answer)
    return [answers[answer] for answer in ready]


def _await(answer: Any) -> Any:
    try:
        return ray.get(answer)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InfrastructureError):
            raise InfrastructureError(str(error.cause)) from None
        raise InfrastructureError(f"a supervisor failed: {error}") from None
    except ray.exceptions.RayError as error:
        raise InfrastructureError(f"a Ray actor was lost: {error}") from None

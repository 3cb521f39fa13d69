"""Leases every device of one model that a cluster has, gains or frees, for as long as a run lasts."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ray

from ..compare.nodes import mismatches, problems
from ..errors import ClusterLost, InfrastructureError, SeatLost
from ..records.case import Device
from ..records.node import Facts, Node
from .cargo import Cargo
from .cluster import POLL_SECONDS, Cluster
from .ray_seats import RaySeat
from .supervisor import Seat

_MOST_SLOTS = 16
_MOST_LOSSES_A_NODE = 10
_SURVEY_SECONDS = 60


class RayFleet:
    def __init__(
        self, cluster: Cluster, device: Device, model: str | None, workers: int | None, cargo: Cargo, wait: float
    ) -> None:
        """`model` None leases no GPU. `workers` None takes a process for each core."""
        self._cluster, self._model, self._cargo, self._wait = cluster, model, cargo, wait
        self._needs_gpu, self._workers = device == "cuda", workers
        self._archives = ray.put(cargo.archives)
        self._asked: list[RaySeat] = []
        self._ready: list[Seat] = []
        self._agreed: dict[str, Facts] = {}
        self._losses: Counter[str] = Counter()
        self._refused: dict[str, str] = {}
        self._lock = threading.Lock()
        self.incidents: list[str] = []

    def seats(self) -> list[Seat]:
        """Those granted by now, which is at least one."""
        deadline = time.monotonic() + self._wait
        while True:
            self._cluster.require_alive()
            self._ask_for_more()
            if ready := list(self._ready):
                return ready
            if self._refused and not self._asked:
                raise InfrastructureError("\n".join(self._refused.values()))
            if time.monotonic() > deadline and not self._cluster.is_embedded:
                what = f"{self._model} GPU".strip() if self._model is not None else "node"
                raise InfrastructureError(f"no {what} of the cluster came free within {self._wait:g} s; see --wait")
            time.sleep(POLL_SECONDS / 5)

    def drop(self, seat: Seat, why: SeatLost) -> None:
        with self._lock:
            if seat in self._asked:
                self._asked = [each for each in self._asked if each is not seat]
                self._ready = [each for each in self._ready if each is not seat]
                self.incidents.append(f"Work was repeated, as {why}")
                self._losses[seat.node] += 1
                if self._losses[seat.node] >= _MOST_LOSSES_A_NODE:
                    self._refused[seat.node] = f"{why}, for the {_MOST_LOSSES_A_NODE}th time"

    def close(self) -> None:
        with self._lock:
            asked, self._asked = self._asked, []
        with suppress(ClusterLost), ThreadPoolExecutor(max(len(asked), 1)) as threads:
            list(threads.map(RaySeat.close, asked))

    def _ask_for_more(self) -> None:
        """For every device, even if few are needed: nobody knows which will come free first."""
        nodes = [node for node in self._cluster.serving(self._model) if node.id not in self._refused]
        places = [node for node in nodes for _ in range(1 if self._model is None else node.gpus)]
        with self._lock:
            held = Counter(seat.node for seat in self._asked)
            for node in places if self._workers_wanted() else []:
                held[node.id] -= 1
                if held[node.id] < 0:
                    seat = RaySeat(self._cluster, node, self._slots(node, len(places)), self._model is not None)
                    self._asked.append(seat)
                    threading.Thread(target=self._install, args=(seat, node), daemon=True).start()

    def _slots(self, node: Node, places: int) -> int:
        if self._workers:
            return -(-self._workers // places)
        return min(max(int(node.cpus / (1 if self._model is None else node.gpus)), 1), _MOST_SLOTS)

    def _workers_wanted(self) -> int:
        return self._workers - sum(seat.slots for seat in self._ready) if self._workers else _MOST_SLOTS

    def _install(self, seat: RaySeat, node: Node) -> None:
        try:
            facts = seat.install(self._cargo, self._archives)
            with self._lock:
                if facts:
                    _require_fit(self._agreed | {node.name: facts}, self._needs_gpu)
                    self._agreed[node.name] = facts
                if slots := min(seat.slots, self._workers_wanted()):
                    seat.slots, self._ready = slots, [*self._ready, seat]
                    return
        except SeatLost as why:
            time.sleep(4 * POLL_SECONDS)  # a dead node stays listed for a while
            self.drop(seat, why)
            return
        except InfrastructureError as error:
            self._refused[node.id] = str(error)
            self.incidents.append(f"A node was left out: {error}")
        with suppress(ClusterLost):
            seat.close()
        with self._lock:
            self._asked = [each for each in self._asked if each is not seat]


def require_fit_nodes(cluster: Cluster, device: Device, model: str | None) -> None:
    """Those that do not answer are left to fail, or to recover, when they are leased."""
    answers = cluster.survey(cluster.serving(model), _SURVEY_SECONDS)
    _require_fit({node.name: facts for node, facts in answers.items() if isinstance(facts, Facts)}, device == "cuda")


def _require_fit(facts_by_node: dict[str, Facts], needs_gpu: bool) -> None:
    found = [f"{name}: {problem}" for name, facts in facts_by_node.items() for problem in problems(facts, needs_gpu)]
    if found := found + [f"the nodes differ: {each}" for each in mismatches(facts_by_node)]:
        raise InfrastructureError("\n".join([*found, "`kernelgate doctor` lists every node"]))

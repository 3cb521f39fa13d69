"""Leases every device of one model that a cluster has, gains or frees, for as long as a run lasts."""

import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ray

from ...backends import DeviceKind
from ...errors import ClusterLost, InfrastructureError, LeaseLost
from ...records.node import Facts, Node
from ..process.supervisor import DeviceLease
from .bundle import Bundle
from .cluster import POLL_SECONDS, Cluster
from .lease import RayLease
from .preflight import mismatches, problems

_MOST_CORES = 16
_CROWDING = 1.25  # workers to a core
_MOST_LOSSES_A_NODE = 10
_SURVEY_SECONDS = 60
_ADVICE = "`kernelgate doctor` lists every node; GPUs that differ in size are chosen as in --gpu A100-80G"


class RayFleet:
    def __init__(
        self,
        cluster: Cluster,
        kind: DeviceKind,
        model: str | None,
        workers: int | None,
        crowds: bool,
        bundle: Bundle,
        wait: float,
    ) -> None:
        """Prepare to lease devices. `model` None leases no GPU, and `workers` None goes by the cores."""
        self._cluster, self._model, self._bundle, self._wait = cluster, model, bundle, wait
        self._needs_gpu, self._workers = kind.needs_gpu, workers
        self._a_core = _CROWDING if crowds else 1
        self._archives = ray.put(bundle.archives)
        self._asked: list[RayLease] = []
        self._ready: list[DeviceLease] = []
        self._set_aside = 0
        self._agreed: dict[str, Facts] = {}
        self._losses: Counter[str] = Counter()
        self._refused: dict[str, str] = {}
        self._lock = threading.Lock()
        self.incidents: list[str] = []

    def leases(self) -> list[DeviceLease]:
        """Wait until a lease is granted, and return all that are."""
        deadline = time.monotonic() + self._wait
        while True:
            self._cluster.require_alive()
            self._ask_for_more()
            # One machine's leases come within moments, and their GPUs may be of several models.
            is_settled = not self._cluster.is_embedded or len(self._ready) + self._set_aside >= len(self._asked)
            if (ready := list(self._ready)) and is_settled:
                return ready
            if self._refused and not self._asked:
                raise InfrastructureError("\n".join(self._refused.values()))
            if time.monotonic() > deadline and not self._cluster.is_embedded:
                what = f"{self._model} GPU".strip() if self._model is not None else "node"
                raise InfrastructureError(f"no {what} of the cluster came free within {self._wait:g} s; see --wait")
            time.sleep(POLL_SECONDS / 5)

    def drop(self, lease: DeviceLease, why: LeaseLost) -> None:
        with self._lock:
            if lease in self._asked:
                self._asked = [each for each in self._asked if each is not lease]
                self._ready = [each for each in self._ready if each is not lease]
                self.incidents.append(f"Work was repeated, as {why}")
                self._losses[lease.node] += 1
                if self._losses[lease.node] >= _MOST_LOSSES_A_NODE:
                    self._refused[lease.node] = f"{why}, for the {_MOST_LOSSES_A_NODE}th time"

    def set_aside(self, lease: DeviceLease) -> None:
        """Give a lease no more work, but keep it, so that its device is not offered again."""
        with self._lock:
            self._ready = [each for each in self._ready if each is not lease]
            self._set_aside += 1

    def close(self) -> None:
        with self._lock:
            asked, self._asked = self._asked, []
        with suppress(ClusterLost), ThreadPoolExecutor(max(len(asked), 1)) as threads:
            list(threads.map(RayLease.close, asked))

    def _ask_for_more(self) -> None:
        """Ask for every device, even if few are needed: nobody knows which will come free first."""
        nodes = [node for node in self._cluster.serving(self._model) if node.id not in self._refused]
        places = [node for node in nodes for _ in range(1 if self._model is None else node.gpus)]
        with self._lock:
            held = Counter(lease.node for lease in self._asked)
            for node in places if self._workers_wanted() else []:
                held[node.id] -= 1
                if held[node.id] < 0:
                    lease = RayLease(self._cluster, node, self._slots(node, len(places)), self._model is not None)
                    self._asked.append(lease)
                    threading.Thread(target=self._install, args=(lease, node), daemon=True).start()

    def _slots(self, node: Node, places: int) -> int:
        if self._workers:
            return -(-self._workers // places)
        cores = min(node.cpus / (1 if self._model is None else node.gpus), _MOST_CORES)
        return max(int(cores * self._a_core), 1)

    def _workers_wanted(self) -> int:
        return self._workers - sum(lease.slots for lease in self._ready) if self._workers else sys.maxsize

    def _install(self, lease: RayLease, node: Node) -> None:
        try:
            facts = lease.install(self._bundle, self._archives)
            with self._lock:
                if facts:
                    _require_fit(self._agreed | {node.name: facts}, self._needs_gpu)
                    self._agreed[node.name] = facts
                if slots := min(lease.slots, self._workers_wanted()):
                    lease.slots, self._ready = slots, [*self._ready, lease]
                    return
        except LeaseLost as why:
            time.sleep(4 * POLL_SECONDS)  # a dead node stays listed for a while
            self.drop(lease, why)
            return
        except InfrastructureError as error:
            self._refused[node.id] = str(error)
            self.incidents.append(f"A node was left out: {error}")
        with suppress(ClusterLost):
            lease.close()
        with self._lock:
            self._asked = [each for each in self._asked if each is not lease]


def require_fit_nodes(cluster: Cluster, kind: DeviceKind, model: str | None) -> None:
    """Refuse nodes that cannot run cases. One that does not answer is left to fail, or recover, when it is leased."""
    answers = cluster.survey(cluster.serving(model), _SURVEY_SECONDS)
    _require_fit({node.name: facts for node, facts in answers.items() if isinstance(facts, Facts)}, kind.needs_gpu)


def _require_fit(facts_by_node: dict[str, Facts], needs_gpu: bool) -> None:
    found = [f"{name}: {problem}" for name, facts in facts_by_node.items() for problem in problems(facts, needs_gpu)]
    if found := found + [f"the nodes differ: {each}" for each in mismatches(facts_by_node)]:
        raise InfrastructureError("\n".join([*found, _ADVICE]))

"""Leases every device of one model that a cluster has, gains or frees, for as long as a run lasts."""

import math
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ray

from ...backends import DeviceKind
from ...errors import ClusterLost, InfrastructureError, LeaseLost
from ...records.node import Node, NodeFacts
from ..process.supervisor import DeviceLease
from .bundle import Bundle
from .cluster import POLL_SECONDS, Cluster
from .lease import RayLease
from .preflight import find_mismatches, find_problems

_MAX_CORES_PER_DEVICE = 16
_OVERSUBSCRIBED_WORKERS_PER_CORE = 1.25
_MAX_LOSSES_PER_NODE = 10
_NODE_QUERY_SECONDS = 60
_ADVICE = "`kernelgate doctor` lists every node; GPUs that differ in size are chosen as in --gpu A100-80G"


class RayFleet:
    """The leases on a Ray cluster's devices of one GPU model."""

    def __init__(
        self,
        cluster: Cluster,
        kind: DeviceKind,
        model: str | None,
        workers: int | None,
        oversubscribes: bool,
        bundle: Bundle,
        wait: float,
    ) -> None:
        """Prepare to lease devices. A `model` of None leases no GPU, and `workers` of None goes by the cores."""
        self._cluster = cluster
        self._needs_gpu = kind.needs_gpu
        self._model = model
        self._max_workers = workers
        self._workers_per_core = _OVERSUBSCRIBED_WORKERS_PER_CORE if oversubscribes else 1
        self._bundle = bundle
        self._archives_ref = ray.put(bundle.archives)
        self._wait = wait
        # All leases that were asked of Ray, and those among them that were granted and take work.
        self._requested: list[RayLease] = []
        self._ready: list[DeviceLease] = []
        self._set_aside_count = 0
        # By name, the nodes in use. A node that joins must match them.
        self._accepted_nodes: dict[str, NodeFacts] = {}
        self._losses_by_node: Counter[str] = Counter()
        # By id, the nodes that are not asked again, each with the reason.
        self._rejected_nodes: dict[str, str] = {}
        self._lock = threading.Lock()
        self.incidents: list[str] = []

    def leases(self) -> list[DeviceLease]:
        """Ask for any new devices, wait until at least one lease is granted, and return all granted leases."""
        deadline = time.monotonic() + self._wait
        while True:
            self._cluster.require_alive()
            self._request_leases()
            # One machine's leases come within moments, and their GPUs may be of several models, so all are awaited.
            are_all_granted = len(self._ready) + self._set_aside_count >= len(self._requested)
            ready = list(self._ready)
            if ready and (are_all_granted or not self._cluster.is_embedded):
                return ready
            if self._rejected_nodes and not self._requested:
                raise InfrastructureError("\n".join(self._rejected_nodes.values()))
            if time.monotonic() > deadline and not self._cluster.is_embedded:
                wanted = "node" if self._model is None else f"{self._model} GPU".strip()
                raise InfrastructureError(f"no {wanted} of the cluster came free within {self._wait:g} s; see --wait")
            time.sleep(POLL_SECONDS / 5)

    def drop(self, lease: DeviceLease, why: LeaseLost) -> None:
        """Forget a leased device that was lost, so that Ray is asked for it again, unless its node has lost too many.

        `why` is the error, which is recorded for the run's notes.
        """
        with self._lock:
            if lease not in self._requested:
                return
            self._requested = [other for other in self._requested if other is not lease]
            self._ready = [other for other in self._ready if other is not lease]
            self.incidents.append(f"Work was repeated, as {why}")
            self._losses_by_node[lease.node] += 1
            if self._losses_by_node[lease.node] >= _MAX_LOSSES_PER_NODE:
                self._rejected_nodes[lease.node] = f"{why}, for the {_MAX_LOSSES_PER_NODE}th time"

    def set_aside(self, lease: DeviceLease) -> None:
        """Give a lease no more work, but keep holding it, so that Ray does not offer its device again."""
        with self._lock:
            self._ready = [other for other in self._ready if other is not lease]
            self._set_aside_count += 1

    def close(self) -> None:
        """Release all leases, in parallel."""
        with self._lock:
            requested, self._requested = self._requested, []
        with suppress(ClusterLost), ThreadPoolExecutor(max(len(requested), 1)) as threads:
            list(threads.map(RayLease.close, requested))

    def _request_leases(self) -> None:
        """Ask Ray for every device that is not asked for yet, even if few are needed: any may come free first."""
        nodes = [node for node in self._cluster.find_nodes(self._model) if node.id not in self._rejected_nodes]
        total_devices = sum(self._count_devices(node) for node in nodes)
        with self._lock:
            if not self._count_missing_workers():
                return
            requested_by_node = Counter(lease.node for lease in self._requested)
            for node in nodes:
                for _ in range(self._count_devices(node) - requested_by_node[node.id]):
                    slots = self._choose_slot_count(node, total_devices)
                    lease = RayLease(self._cluster, node, slots, with_gpu=self._model is not None)
                    self._requested.append(lease)
                    threading.Thread(target=self._set_up_lease, args=(lease, node), daemon=True).start()

    def _count_devices(self, node: Node) -> int:
        """Return how many leases a node can grant: one for each GPU, or one in all if no GPU is used."""
        return 1 if self._model is None else node.gpus

    def _choose_slot_count(self, node: Node, total_devices: int) -> int:
        """Return how many workers to run on each of a node's devices: a share of `--workers`, or of its cores."""
        if self._max_workers:
            return math.ceil(self._max_workers / total_devices)
        cores = min(node.cpus / self._count_devices(node), _MAX_CORES_PER_DEVICE)
        return max(int(cores * self._workers_per_core), 1)

    def _count_missing_workers(self) -> int:
        """Return how many more worker slots `--workers` allows, or a huge number if it was not given."""
        if not self._max_workers:
            return sys.maxsize
        return self._max_workers - sum(lease.slots for lease in self._ready)

    def _set_up_lease(self, lease: RayLease, node: Node) -> None:
        """Wait until Ray grants the requested device, install the project on its node, and start using the device.

        Release it instead if the node is unusable, or there are enough workers already.
        """
        try:
            facts = lease.install(self._bundle, self._archives_ref)
            if self._accept_lease(lease, node, facts):
                return
        except LeaseLost as why:
            time.sleep(4 * POLL_SECONDS)  # a dead node stays listed for a while
            self.drop(lease, why)
            return
        except InfrastructureError as error:
            self._rejected_nodes[node.id] = str(error)
            self.incidents.append(f"A node was left out: {error}")
        with suppress(ClusterLost):
            lease.close()
        with self._lock:
            self._requested = [other for other in self._requested if other is not lease]

    def _accept_lease(self, lease: RayLease, node: Node, facts: NodeFacts | None) -> bool:
        """Make a device that Ray has granted available for work. Return False instead if there are enough workers.

        Raise InfrastructureError if `facts`, the node's package versions and GPUs, show that it cannot run cases or
        differs from the nodes in use.
        """
        with self._lock:
            if facts:
                _require_usable_and_alike(self._accepted_nodes | {node.name: facts}, self._needs_gpu)
                self._accepted_nodes[node.name] = facts
            slots = min(lease.slots, self._count_missing_workers())
            if not slots:
                return False
            lease.slots = slots
            self._ready = [*self._ready, lease]
            return True


def require_usable_nodes(cluster: Cluster, kind: DeviceKind, model: str | None) -> None:
    """Raise InfrastructureError if the nodes with a GPU model cannot run cases, or differ from one another.

    A node that does not answer is left to fail, or to recover, when it is leased.
    """
    answers = cluster.query_nodes(cluster.find_nodes(model), _NODE_QUERY_SECONDS)
    facts_by_node = {node.name: facts for node, facts in answers.items() if isinstance(facts, NodeFacts)}
    _require_usable_and_alike(facts_by_node, kind.needs_gpu)


def _require_usable_and_alike(facts_by_node: dict[str, NodeFacts], needs_gpu: bool) -> None:
    """Raise InfrastructureError if a node lacks a package or a GPU, or if the nodes differ in torch, Triton or GPU."""
    lines = []
    for name, facts in facts_by_node.items():
        lines += [f"{name}: {problem}" for problem in find_problems(facts, needs_gpu)]
    lines += [f"the nodes differ: {mismatch}" for mismatch in find_mismatches(facts_by_node)]
    if lines:
        raise InfrastructureError("\n".join([*lines, _ADVICE]))

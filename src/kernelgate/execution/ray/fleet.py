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
from ...errors import ClusterLost, InfrastructureError, LeaseLost, LeaseOutOfMemory
from ...records.node import Node, NodeFacts
from ..capacity import MAX_CORES_PER_DEVICE, choose_worker_count
from ..pool_options import PoolOptions
from ..process.supervisor import DeviceLease
from .bundle import Bundle
from .cluster import POLL_SECONDS, Cluster
from .lease import RayLease
from .preflight import find_mismatches, find_problems

_OVERSUBSCRIBED_WORKERS_PER_CORE = 1.25
_MAX_LOSSES_PER_NODE = 10
_NODE_QUERY_SECONDS = 60
_ADVICE = "`kernelgate doctor` lists every node; GPUs that differ in size are chosen as in --gpu A100-80G"


class RayFleet:
    """The leases on a Ray cluster's devices of one GPU model."""

    def __init__(
        self, cluster: Cluster, kind: DeviceKind, model: str | None, options: PoolOptions, bundle: Bundle
    ) -> None:
        """Prepare to lease devices. A `model` of None leases no GPU."""
        self._cluster = cluster
        self._kind = kind
        self._model = model
        self._max_workers = options.workers
        self._workers_per_core = _OVERSUBSCRIBED_WORKERS_PER_CORE if options.should_oversubscribe(kind) else 1
        # A command that times has a second process in each slot, for the base or for the peers.
        self._processes_per_slot = 2 if options.may_time else 1
        self._most_gpus = options.most_gpus
        self._bundle = bundle
        self._archives_ref = ray.put(bundle.archives)
        self._wait = options.wait
        self._started = time.monotonic()
        # All leases that were asked of Ray, and those among them that were granted and take work.
        self._requested: list[RayLease] = []
        self._ready: list[DeviceLease] = []
        self._set_aside_count = 0
        # By name, the nodes in use. A node that joins must match them.
        self._accepted_nodes: dict[str, NodeFacts] = {}
        self._losses_by_node: Counter[str] = Counter()
        # By node id, the most slots that a lease gets there, since Ray has ended one with more for lack of memory.
        self._slot_limits: dict[str, int] = {}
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
                wanted = "node that offers CPUs" if self._model is None else f"{self._model} GPU".strip()
                raise InfrastructureError(f"no {wanted} of the cluster came free within {self._wait:g} s; see --wait")
            time.sleep(POLL_SECONDS / 5)

    def find_group(self, count: int, preferred: DeviceLease) -> list[DeviceLease]:
        """Return all leases of a node on which the run holds `count` GPUs or more, or none if there is no such node.

        That is the node of the `preferred` lease if possible. GPUs that other jobs hold are awaited until --wait has
        passed since the run began.
        """
        while any(self._count_gpus(node) >= count for node in self._list_usable_nodes()):
            leases = self.leases()
            for node in dict.fromkeys(lease.node for lease in (preferred, *leases)):
                on_node = [lease for lease in leases if lease.node == node]
                if len(on_node) >= count:
                    return on_node
            if self._cluster.is_embedded or time.monotonic() > self._started + self._wait:
                break
            time.sleep(POLL_SECONDS)
        return []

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
            if isinstance(why, LeaseOutOfMemory):
                self._slot_limits[lease.node] = max(lease.slots // 2, 1)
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
        nodes = self._list_usable_nodes()
        total_devices = sum(self._count_devices(node) for node in nodes)
        with self._lock:
            requested_by_node = Counter(lease.node for lease in self._requested)
            for node in filter(self._is_another_lease_wanted, nodes):
                for _ in range(self._count_devices(node) - requested_by_node[node.id]):
                    slots = self._count_most_slots(total_devices)
                    lease = RayLease(self._cluster, node, slots, with_gpu=self._model is not None)
                    self._requested.append(lease)
                    threading.Thread(target=self._set_up_lease, args=(lease, node), daemon=True).start()

    def _list_usable_nodes(self) -> list[Node]:
        """Return the live nodes that have this fleet's kind of device, and that have not been rejected."""
        return [node for node in self._cluster.find_nodes(self._model) if node.id not in self._rejected_nodes]

    def _is_another_lease_wanted(self, node: Node) -> bool:
        """Return whether the run lacks workers, or lacks a group of GPUs for its tests which this node could give."""
        if self._count_missing_workers():
            return True
        most_held = max(Counter(lease.node for lease in self._ready).values())
        return most_held < min(self._most_gpus, self._count_gpus(node))

    def _count_gpus(self, node: Node) -> int:
        """Return how many GPUs a node can lease to this fleet."""
        return 0 if self._model is None else node.gpus

    def _count_devices(self, node: Node) -> int:
        """Return how many leases a node can grant: one for each GPU, or one in all if no GPU is used."""
        return 1 if self._model is None else node.gpus

    def _count_most_slots(self, total_devices: int) -> int:
        """Return the most workers that a device can get: its share of `--workers`, or what any machine is given."""
        if self._max_workers:
            return math.ceil(self._max_workers / total_devices)
        return int(MAX_CORES_PER_DEVICE * self._workers_per_core)

    def _fit_to_node(self, lease: RayLease, node: Node) -> None:
        """Lower a granted lease's number of slots to what its node has room for. --workers is taken as it is."""
        capacity = lease.measure_capacity(self._kind.name)
        if not self._max_workers:
            lease.slots, limited_by = choose_worker_count(
                capacity,
                self._count_devices(node),
                self._kind.needs_gpu,
                self._workers_per_core,
                self._processes_per_slot,
            )
            if limited_by:
                self.incidents.append(f"A device got only {lease.slots} of the usual workers, as {limited_by}")
        lease.slots = min(lease.slots, self._slot_limits.get(node.id, lease.slots))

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
            self._fit_to_node(lease, node)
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
                _require_usable_and_alike(self._accepted_nodes | {node.name: facts}, self._kind.needs_gpu)
                self._accepted_nodes[node.name] = facts
            if not self._is_another_lease_wanted(node):
                return False
            lease.slots = min(lease.slots, self._count_missing_workers())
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

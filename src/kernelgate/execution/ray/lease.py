"""Sends the driver's requests to one leased device: a Ray actor, with copies of the project on its node."""

import pickle
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from msgspec.structs import replace

from ... import interruption
from ...backends import device_kinds
from ...errors import InfrastructureError, LeaseLost, LeaseOutOfMemory
from ...records.case import Device
from ...records.node import Node, NodeFacts
from ...records.requests import Answer, Check, Reply, Request, TestsRun, WorkerSpec
from ...records.result import Gap, Reason
from ...records.run import Environment
from ...shortening import join_some
from ...store import files
from ..capacity import Capacity
from ..process.supervisor import TimeLimits
from .bundle import Bundle
from .cluster import Cluster, get_gpu_listing_commands, pin_to_node
from .node import DeviceActor

_CLOSE_SECONDS = 10
_CLOSE_SECONDS_IF_INTERRUPTED = 1.5


class RayLease:
    """A `DeviceLease` that a Ray actor holds."""

    def __init__(self, cluster: Cluster, node: Node, slots: int, with_gpu: bool) -> None:
        """Ask Ray for an actor on a node. `install` waits until the actor is granted."""
        self.node = node.id
        self.slots = slots
        self.gpu_ids: tuple[str, ...] = ()
        self._cluster = cluster
        self._node_name = node.name
        self._cores = int(node.cpus)
        self._actor = (
            ray.remote(DeviceActor)
            .options(
                num_gpus=int(with_gpu),  # a whole GPU, so that Ray gives it to no other job
                num_cpus=0,
                max_concurrency=2 * slots + 1,  # each slot's request and its prefetched one, and a call to stop
                scheduling_strategy=pin_to_node(node),
            )
            .remote()
        )
        # Where the bundle is unpacked on the node, and where each tree lies in that folder. `install` sets both.
        self._remote_folder = Path()
        self._tree_folders: Mapping[str, str] = {}
        self._withheld: frozenset[Path] = frozenset()

    def install(self, bundle: Bundle, archives_ref: Any) -> NodeFacts | None:
        """Wait until Ray grants the device, and unpack kernelgate's and the project's files, `bundle`, on its node.

        Return the node's package versions, GPUs and the like, or None if this run started its own local Ray.
        `archives_ref` refers to the bundle's archives in Ray's object store.
        """
        call = self._actor.install.remote(archives_ref, self._cluster.variables, get_gpu_listing_commands())
        folder, facts = self._wait_for_actor(call)
        self._remote_folder = Path(folder)
        self._tree_folders, self._withheld = bundle.tree_folders, bundle.withheld
        self._wait_for_actor(self._actor.make_folders.remote(list(bundle.tree_folders.values())))
        self.gpu_ids = tuple(self._wait_for_actor(self._actor.list_gpu_ids.remote()))
        return NodeFacts(**facts) if facts else None

    def measure_capacity(self, device: Device) -> Capacity:
        """Return what the node has free, within the cores that Ray offers. Raise if the GPU cannot be shared."""
        capacity: Capacity = self._call_supervisor("measure_capacity", device, next(iter(self.gpu_ids), None))
        self._cores = max(min(self._cores, int(capacity.cores)), 1)
        return capacity._replace(cores=self._cores)

    def start(self, slot: int, spec: WorkerSpec) -> Environment:
        """Start a slot's worker on the node unless it is running, and return its hardware and software versions."""
        return self._call_supervisor("start", slot, self._to_remote_spec(spec))

    def run(self, slot: int, spec: WorkerSpec, request: Request[Answer], limits: TimeLimits) -> Reply[Answer]:
        """Run a request in a slot's worker on the node, and return the reply."""
        reply = self._run_and_fetch_dump(slot, self._to_remote_spec(spec), request, limits)
        return self._name_unsent_files(reply, Path(spec.tree.root))

    def _run_and_fetch_dump(
        self, slot: int, remote_spec: WorkerSpec, request: Request[Answer], limits: TimeLimits
    ) -> Reply[Answer]:
        """Run a request on the node, and copy back the tensors that a failed check dumps there."""
        local_dump = request.dump if self._tree_folders and isinstance(request, Check) else None
        if not local_dump:
            return self._call_supervisor("run", slot, remote_spec, request, limits)
        remote_dump = str(self._remote_folder / secrets.token_hex(4))
        reply = self._call_supervisor("run", slot, remote_spec, replace(request, dump=remote_dump), limits)
        if reply.result.verdict == "failed":
            return self._fetch_dump(reply, remote_dump, local_dump)
        return reply

    def stop(self, from_slot: int) -> None:
        """Kill the workers of the slots numbered `from_slot` and higher."""
        self._call_supervisor("stop", from_slot)

    def retire(self, slot: int) -> None:
        """Kill one slot's workers, once they have answered the requests that are under way."""
        self._call_supervisor("retire", slot)

    def close(self) -> None:
        """Have the actor kill its workers and remove its files, then kill the actor, which releases the device."""
        is_installed = self._remote_folder != Path()
        if is_installed:
            seconds = _CLOSE_SECONDS_IF_INTERRUPTED if interruption.was_signalled() else _CLOSE_SECONDS
            with suppress(InfrastructureError, TimeoutError):  # a lost actor has taken its processes with it
                self._wait_for_actor(self._actor.close.remote(), time.monotonic() + seconds)
        self._cluster.require_alive()
        ray.kill(self._actor)

    def _fetch_dump(self, reply: Reply[Answer], remote_dump: str, local_dump: str) -> Reply[Answer]:
        """Move a failure's dumped files from the node to this machine. Return the reply with the local path in it."""
        for name, data in self._wait_for_actor(self._actor.take_files.remote(remote_dump)).items():
            files.write(Path(local_dump, Path(name).name), data)
        result = reply.result
        findings = [
            replace(finding, message=finding.message.replace(remote_dump, local_dump)) for finding in result.findings
        ]
        message = result.message.replace(remote_dump, local_dump)
        return replace(reply, result=replace(result, message=message, findings=findings))

    def _name_unsent_files(self, reply: Reply[Answer], root: Path) -> Reply[Answer]:
        """Return a reply that names the files under `root` which the project's code lacked, as they were not sent.

        A failure then says nothing about the kernel. Code often looks for an ignored file, such as `.env`, and does
        without, so such a file is named only beside a failure to load.
        """
        unsent = [name for name in reply.missing_files if root / name in self._withheld]
        if reply.result.reason == Reason.CANNOT_LOAD:
            unsent = [name for name in reply.missing_files if (root / name).is_file()]
        if not unsent:
            return reply
        what = f"{reply.result.op} looked for {join_some(unsent, 3)}, which the cluster was not sent"
        advice = "have git track it, or name it in the manifest's `ship`"
        outcomes = reply.answer.outcomes if isinstance(reply.answer, TestsRun) else []
        if reply.result.verdict not in ("failed", "error") and not any(outcome.has_failed for outcome in outcomes):
            return replace(reply, gaps=[*reply.gaps, Gap(what, Reason.NOT_SENT, advice)])
        message = f"{what}; {advice}\n{reply.result.message}".rstrip()
        result = replace(reply.result, verdict="error", reason=Reason.NOT_SENT, message=message, findings=[])
        return replace(reply, result=result, answer=None)

    def _to_remote_spec(self, spec: WorkerSpec) -> WorkerSpec:
        """Return a worker's settings for the remote node: with its core count, and its path to the project."""
        spec = replace(spec, cores=self._cores)
        if device_kinds()[spec.device].needs_gpu:
            spec = replace(spec, gpu_ids=spec.gpu_ids or self.gpu_ids)
        tree = spec.tree
        if tree.root not in self._tree_folders:
            return spec
        root = str(self._remote_folder / self._tree_folders[tree.root])
        # A node that shares the driver's file system may have the work tree installed, and must not import from it.
        tree = replace(tree, root=root, work_tree_root=tree.work_tree_root or tree.root)
        return replace(spec, tree=tree, is_tree_sent=True)

    def _call_supervisor(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `Supervisor` on the node, and return its result."""
        outcome = pickle.loads(
            self._wait_for_actor(self._actor.call_supervisor.remote(method, pickle.dumps(arguments)))
        )
        if isinstance(outcome, LeaseLost):
            ray.kill(self._actor)
            raise LeaseLost(f"a worker on {self._node_name} was killed as it started")
        if isinstance(outcome, InfrastructureError):
            raise InfrastructureError(f"on {self._node_name}, {outcome}")
        return outcome

    def _wait_for_actor(self, object_ref: Any, deadline: float = float("inf")) -> Any:
        """Return the result of a call to the actor. Turn Ray's errors into LeaseLost or InfrastructureError."""
        try:
            return self._cluster.wait_for_result(object_ref, deadline)
        except ray.exceptions.RayTaskError as error:
            raise InfrastructureError(f"on {self._node_name}, {error}") from None
        except ray.exceptions.OutOfMemoryError:
            raise LeaseOutOfMemory(f"Ray ended the workers on {self._node_name}, which ran short of memory") from None
        except ray.exceptions.RayError as error:
            ray.kill(self._actor)  # one that is only out of reach would keep its device
            raise LeaseLost(f"a Ray actor on {self._node_name} was lost with {type(error).__name__}") from None

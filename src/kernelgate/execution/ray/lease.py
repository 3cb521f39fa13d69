"""One leased device, as the driver sees it: a Ray actor, and the copies of the project that lie beside it."""

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from msgspec.structs import replace

from ... import interruption
from ...errors import InfrastructureError, LeaseLost
from ...records.node import Facts, Node
from ...records.requests import Answer, Check, Reply, Request, WorkerSpec
from ...records.run import Environment
from ...store import files
from ..process.supervisor import Limits
from .bundle import Bundle
from .cluster import Cluster, inventories, pinned_to
from .node import Host

_CLOSING_SECONDS, _CLOSING_SECONDS_IN_HASTE = 10, 1.5


class RayLease:
    def __init__(self, cluster: Cluster, node: Node, slots: int, with_gpu: bool) -> None:
        self.node, self.slots = node.id, slots
        self._cluster, self._name, self._cores = cluster, node.name, int(node.cpus)
        # A whole GPU, so that Ray gives it to no other job.
        self._actor = (
            ray.remote(Host)
            .options(
                num_gpus=int(with_gpu),
                num_cpus=0,
                max_concurrency=2 * slots + 1,  # a request that waits its turn, and a call to stop
                scheduling_strategy=pinned_to(node),
            )
            .remote()
        )
        self._folder = Path()
        self._places: Mapping[str, str] = {}

    def install(self, bundle: Bundle, archives: Any) -> Facts | None:
        """Wait for the device and unpack the bundle beside it. `archives` are the bundle's, in Ray's object store."""
        folder, facts = self._await(self._actor.install.remote(archives, self._cluster.variables, inventories()))
        self._folder, self._places = Path(folder), bundle.places
        return Facts(**facts) if facts else None

    def start(self, slot: int, spec: WorkerSpec) -> Environment:
        return self._await(self._actor.call.remote("start", slot, self._over_there(spec)))

    def run(self, slot: int, spec: WorkerSpec, request: Request[Answer], limits: Limits) -> Reply[Answer]:
        here = request.dump if self._places and isinstance(request, Check) else None
        there = str(self._folder / secrets.token_hex(4))
        sent = replace(request, dump=there) if here else request
        reply = self._await(self._actor.call.remote("run", slot, self._over_there(spec), sent, limits))
        if not (here and reply.result.verdict == "failed"):
            return reply
        for name, data in self._await(self._actor.take_files.remote(there)).items():
            files.write(Path(here, Path(name).name), data)
        findings = [replace(it, message=it.message.replace(there, here)) for it in reply.result.findings]
        result = replace(reply.result, message=reply.result.message.replace(there, here), findings=findings)
        return replace(reply, result=result)

    def stop(self, from_slot: int) -> None:
        self._await(self._actor.call.remote("stop", from_slot))

    def close(self) -> None:
        if self._folder != Path():
            seconds = _CLOSING_SECONDS_IN_HASTE if interruption.has_come() else _CLOSING_SECONDS
            with suppress(InfrastructureError, TimeoutError):  # a lost actor has taken its processes with it
                self._await(self._actor.close.remote(), time.monotonic() + seconds)
        self._cluster.require_alive()
        ray.kill(self._actor)

    def _over_there(self, spec: WorkerSpec) -> WorkerSpec:
        tree, spec = spec.tree, replace(spec, cores=self._cores)
        if tree.root not in self._places:
            return spec
        root = str(self._folder / self._places[tree.root])
        # A node that shares the driver's file system may have the work tree installed, and must not import from it.
        return replace(spec, tree=replace(tree, root=root, stands_in_for=tree.stands_in_for or tree.root))

    def _await(self, answer: Any, deadline: float = float("inf")) -> Any:
        try:
            return self._cluster.result(answer, deadline)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, LeaseLost):
                ray.kill(self._actor)
                raise LeaseLost(f"a worker on {self._name} was killed as it started") from None
            known = isinstance(error.cause, InfrastructureError)
            raise InfrastructureError(f"on {self._name}, {error.cause if known else error}") from None
        except ray.exceptions.RayError as error:
            ray.kill(self._actor)  # one that is only out of reach would keep its device
            raise LeaseLost(f"a Ray actor on {self._name} was lost with {type(error).__name__}") from None

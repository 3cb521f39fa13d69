"""Opens the pools of a run: one for each GPU model, in turn."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from .. import backends
from ..records.case import Device
from ..records.tree import Tree
from .pool import Pool
from .process.supervisor import Limits
from .ray.bundle import Bundle
from .ray.start import connected
from .timeline import Timeline


@dataclass(frozen=True)
class Demand:
    # None: a GPU if there is one.
    device: Device | None
    models: Sequence[str]
    # None: a process for each core. 0: this process.
    workers: int | None
    address: str | None
    wait: float
    limits: Limits
    sanitize: bool
    store: str | None
    may_time: bool
    # Only in this process.
    debugs: bool
    shows_output: bool
    # As in `WorkerSpec`.
    has_stand_in: bool = False

    def crowds(self, kind: backends.DeviceKind) -> bool:
        """Whether to start more workers than cores. Many wait for the GPU, or for a kernel that another compiles."""
        return kind.needs_gpu and self.workers is None and not (self.may_time or self.sanitize)


def pools(demand: Demand, tree: Tree, timeline: Timeline, pack: Callable[[], Bundle]) -> Generator[Pool, None, None]:
    """Yield each pool in turn; close it when done. Whatever the cluster cannot give is reported before the first."""
    if demand.workers == 0:
        from .in_process import InProcessLease  # imports torch

        with closing(InProcessLease(demand.device, demand.debugs, demand.shows_output)) as lease:
            pool = Pool(lease.kind, lease, tree, demand.limits, timeline, in_process=True, store=demand.store)
            yield replace(pool, has_stand_in=demand.has_stand_in)
        return
    with connected(demand.address, None if demand.sanitize else demand.device or backends.likely().name) as cluster:
        from .ray.fleet import RayFleet, require_fit_nodes  # imports Ray, which `connected` must do first

        bundle = Bundle() if cluster.is_embedded else pack()
        kind, models = cluster.resolve(demand.device, demand.models, demand.wait)
        for model in [] if cluster.is_embedded else models:
            require_fit_nodes(cluster, kind, model)
        for model in models:
            crowds = demand.crowds(kind)
            with closing(RayFleet(cluster, kind, model, demand.workers, crowds, bundle, demand.wait)) as fleet:
                pool = Pool(kind, fleet, tree, demand.limits, timeline, model, demand.sanitize, store=demand.store)
                yield replace(pool, may_time=demand.may_time, is_crowded=crowds, has_stand_in=demand.has_stand_in)

"""Opens the pools of a run: one for each GPU model, in turn."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import pytest

from ..records.case import Device
from ..records.task import Tree
from .cargo import Cargo
from .pool import Pool
from .ray_start import connected
from .supervisor import Limits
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


def pools(
    demand: Demand, tree: Tree, session: pytest.Session, timeline: Timeline, pack: Callable[[], Cargo]
) -> Generator[Pool, None, None]:
    """Close it when done. Whatever the cluster cannot give is reported before the first."""
    if demand.workers == 0:
        from .in_process import InProcessSeat  # imports torch

        with closing(InProcessSeat(session, demand.device)) as seat:
            yield Pool(seat.device, seat, tree, demand.limits, timeline, in_process=True)
        return
    with connected(demand.address) as cluster:
        from .fleet import RayFleet, require_fit_nodes  # imports Ray, which `connected` must do first

        cargo = Cargo() if cluster.is_embedded else pack()
        device, models = cluster.resolve(demand.device, demand.models, demand.wait)
        for model in [] if cluster.is_embedded else models:
            require_fit_nodes(cluster, device, model)
        for model in models:
            with closing(RayFleet(cluster, device, model, demand.workers, cargo, demand.wait)) as fleet:
                yield Pool(device, fleet, tree, demand.limits, timeline, model, demand.sanitize)

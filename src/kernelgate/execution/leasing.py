"""Leases the devices of a run, and opens a worker pool for each GPU model in turn."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from .. import backends
from ..records.case import Device
from ..records.tree import Tree
from .pool import Pool
from .process.supervisor import TimeLimits
from .ray.bundle import Bundle
from .ray.start import connect_to_ray
from .timeline import Timeline


@dataclass(frozen=True)
class PoolOptions:
    """The devices and the workers that a run asks for."""

    # None: a GPU if there is one.
    device: Device | None
    # The GPU models that `--gpu` names.
    models: Sequence[str]
    # None: a process for each core. 0: this process.
    workers: int | None
    # Of a Ray cluster. None or "local": start an embedded Ray.
    address: str | None
    # The seconds to wait for a cluster's device to come free.
    wait: float
    limits: TimeLimits
    sanitize: bool
    store: str | None
    may_time: bool
    # `--pdb` and `-s`, which work only in this process.
    debugs: bool
    shows_output: bool
    # Without a GPU: whether the project's code always sees an emulated one.
    emulates_gpu: bool = False

    def should_oversubscribe(self, kind: backends.DeviceKind) -> bool:
        """Return whether to start more workers than there are cores.

        That pays on a GPU `kind` of device where nothing is timed, since many workers wait for the GPU, or for a kernel
        that another compiles.
        """
        return kind.needs_gpu and self.workers is None and not (self.may_time or self.sanitize)


def open_pools(
    demand: PoolOptions, tree: Tree, timeline: Timeline, pack: Callable[[], Bundle]
) -> Generator[Pool, None, None]:
    """Yield a worker pool for each GPU model in turn, releasing each pool's devices before the next is opened.

    `demand` has the options for devices and workers, and `tree` is the copy of the project that the workers import. The
    caller must close the generator. `pack` makes the files to send to a cluster's nodes.
    """
    if demand.workers == 0:
        yield from _open_in_process_pool(demand, tree, timeline)
    else:
        yield from _open_ray_pools(demand, tree, timeline, pack)


def _open_in_process_pool(options: PoolOptions, tree: Tree, timeline: Timeline) -> Generator[Pool, None, None]:
    """Yield the one pool of `--workers 0`, whose worker is this process."""
    from .in_process import InProcessLease  # imports torch

    with closing(InProcessLease(options.device, options.debugs, options.shows_output)) as lease:
        yield Pool(
            lease.kind,
            lease,
            tree,
            options.limits,
            timeline,
            in_process=True,
            store=options.store,
            emulates_gpu=options.emulates_gpu,
        )


def _open_ray_pools(
    options: PoolOptions, tree: Tree, timeline: Timeline, pack: Callable[[], Bundle]
) -> Generator[Pool, None, None]:
    """Start or join Ray, and yield a pool of workers for each GPU model in turn.

    Missing GPUs and unusable nodes raise an error before the first pool. `tree` is the copy of the project that the
    workers import, and `pack` makes the files to send to a cluster's nodes.
    """
    # Workers under the sanitizer are not forked, so they have no use for an early fork server.
    likely_device = None if options.sanitize else (options.device or backends.guess_local_kind().name)
    with connect_to_ray(options.address, likely_device) as cluster:
        from .ray.fleet import RayFleet, require_usable_nodes  # imports Ray, whose settings must be made first

        bundle = Bundle() if cluster.is_embedded else pack()
        kind, models = cluster.choose_device_and_models(options.device, options.models, options.wait)
        if not cluster.is_embedded:
            for model in models:
                require_usable_nodes(cluster, kind, model)
        oversubscribes = options.should_oversubscribe(kind)
        for model in models:
            fleet = RayFleet(cluster, kind, model, options.workers, oversubscribes, bundle, options.wait)
            with closing(fleet):
                yield Pool(
                    kind,
                    fleet,
                    tree,
                    options.limits,
                    timeline,
                    model=model,
                    sanitize=options.sanitize,
                    store=options.store,
                    may_time=options.may_time,
                    is_crowded=oversubscribes,
                    emulates_gpu=options.emulates_gpu,
                )

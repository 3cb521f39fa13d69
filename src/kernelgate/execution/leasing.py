"""Leases the devices of a run, and opens a worker pool for each GPU model in turn."""

from collections.abc import Callable, Generator
from contextlib import closing

from .. import backends
from ..records.tree import Tree
from .pool import Pool
from .pool_options import PoolOptions
from .ray.bundle import Bundle
from .ray.start import connect_to_ray
from .timeline import Timeline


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
        for model in models:
            fleet = RayFleet(cluster, kind, model, options, bundle)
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
                    is_crowded=options.should_oversubscribe(kind),
                    emulates_gpu=options.emulates_gpu,
                )

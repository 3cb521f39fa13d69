"""Reuses this machine's Ray and its leases from one run to the next, for `watch` and `bisect`."""

import dataclasses
import sys
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing

from msgspec.structs import replace

from ..records.tree import Tree
from .leasing import open_pools
from .pool import Pool
from .pool_options import PoolOptions
from .ray.bundle import Bundle
from .timeline import Timeline


class ReusablePool:
    """Holds one local pool open across runs, and gives each run workers that have never imported the project."""

    def __init__(self, resources: ExitStack, on_poll: Callable[[], None] = lambda: None) -> None:
        """Begin without a pool. `resources` will close the pool, and `on_poll` is called while answers are awaited."""
        self._resources = resources
        self._on_poll = on_poll
        self._pool: Pool | None = None
        self._has_fresh_workers = False

    def open_pools(
        self, demand: PoolOptions, tree: Tree, timeline: Timeline, pack: Callable[[], Bundle]
    ) -> Generator[Pool, None, None]:
        """Yield the previous run's pool of devices with fresh workers, or open the pool if this is the first run.

        `demand` has the options for devices and workers, and `tree` is the copy of the project that the workers import.
        On a cluster, new pools are opened for every run, since the nodes hold a copy of the project, which `pack`
        makes.
        """
        if demand.address not in (None, "local"):
            with closing(open_pools(demand, tree, timeline, pack)) as cluster_pools:
                for pool in cluster_pools:
                    yield dataclasses.replace(pool, on_poll=self._on_poll)
            return
        if not self._pool:
            self._pool = next(self._resources.enter_context(closing(open_pools(demand, tree, timeline, pack))))
        elif not self._has_fresh_workers:
            self._stop_workers()
        self._has_fresh_workers = False
        if self._pool.in_process:
            # Naming a Python gives a tree processes of its own, also with --workers 0.
            tree = replace(tree, python=sys.executable)
        self._pool.fleet.incidents.clear()
        self._pool = dataclasses.replace(
            self._pool,
            tree=tree,
            timeline=timeline,
            remarks={},
            gaps={},
            store_uses=set(),
            emulates_gpu=demand.emulates_gpu,
        )
        yield dataclasses.replace(self._pool, on_poll=self._on_poll)

    def restart_workers(self) -> None:
        """Kill the workers that have run cases, and start new ones in the background for the next run."""
        if self._pool and not self._has_fresh_workers:
            self._stop_workers()
            self._has_fresh_workers = True
            self._pool.start_in_background()

    def _stop_workers(self) -> None:
        """Kill the pool's workers and count the restart, so that a request under way cannot reach a new worker."""
        assert self._pool
        self._pool.stop()
        self._pool = dataclasses.replace(self._pool, generation=self._pool.generation + 1)

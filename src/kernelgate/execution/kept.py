"""Keeps this machine's Ray, and workers that have started but have never imported the project."""

import dataclasses
import sys
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing

from msgspec.structs import replace

from ..records.tree import Tree
from .opening import Demand, pools
from .pool import Pool
from .ray.bundle import Bundle
from .timeline import Timeline


class KeptWorkers:
    def __init__(self, resources: ExitStack, on_poll: Callable[[], None] = lambda: None) -> None:
        self._resources, self._on_poll = resources, on_poll
        self._pool: Pool | None = None
        self._are_unused = False

    def pools(
        self, demand: Demand, tree: Tree, timeline: Timeline, pack: Callable[[], Bundle]
    ) -> Generator[Pool, None, None]:
        """Stand in for `opening.pools`. Nothing is kept on a cluster, whose nodes have a copy of the project."""
        if demand.address not in (None, "local"):
            with closing(pools(demand, tree, timeline, pack)) as each:
                yield from (dataclasses.replace(pool, on_poll=self._on_poll) for pool in each)
            return
        if not self._pool:
            self._pool = next(self._resources.enter_context(closing(pools(demand, tree, timeline, pack))))
        elif not self._are_unused:
            self._retire()
        self._are_unused = False
        # Naming a Python gives a tree processes of its own, also with --workers 0.
        own = replace(tree, python=sys.executable) if self._pool.in_process else tree
        self._pool.fleet.incidents.clear()
        self._pool = dataclasses.replace(self._pool, tree=own, timeline=timeline, remarks={}, gaps={})
        self._pool = dataclasses.replace(self._pool, has_stand_in=demand.has_stand_in)
        yield dataclasses.replace(self._pool, on_poll=self._on_poll)

    def get_ready(self) -> None:
        """Put fresh workers in the place of those that have run cases."""
        if self._pool and not self._are_unused:
            self._retire()
            self._are_unused = True
            self._pool.start_in_the_background()

    def _retire(self) -> None:
        """End the workers. A request that is still on its way names the old edition, and cannot reach a new one."""
        assert self._pool
        self._pool.stop()
        self._pool = dataclasses.replace(self._pool, edition=self._pool.edition + 1)

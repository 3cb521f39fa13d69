"""Gives a test that needs several GPUs that many leases of one node to itself, while the other leases work on."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .process.supervisor import DeviceLease


class GpuGroups:
    """Keeps track of which leases are running ordinary requests, and which are reserved for a group."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._request_counts: Counter[DeviceLease] = Counter()
        self._reserved: set[DeviceLease] = set()

    @contextmanager
    def sharing(self, lease: DeviceLease) -> Iterator[None]:
        """Wait until a lease belongs to no group, and keep it out of groups for the block."""
        with self._changed:
            self._changed.wait_for(lambda: lease not in self._reserved)
            self._request_counts[lease] += 1
        try:
            yield
        finally:
            with self._changed:
                self._request_counts[lease] -= 1
                self._changed.notify_all()

    @contextmanager
    def reserving(self, leases: Sequence[DeviceLease], count: int) -> Iterator[list[DeviceLease]]:
        """Reserve `count` of one node's leases for the block, and yield them once their requests have ended."""

        def list_unreserved() -> list[DeviceLease]:
            """Return the node's leases that belong to no group."""
            return [lease for lease in leases if lease not in self._reserved]

        with self._changed:
            # All are taken at once, since two groups that each held a part would wait for each other.
            self._changed.wait_for(lambda: len(list_unreserved()) >= count)
            group = list_unreserved()[:count]
            self._reserved.update(group)
            self._changed.wait_for(lambda: not any(self._request_counts[lease] for lease in group))
        try:
            yield group
        finally:
            with self._changed:
                self._reserved.difference_update(group)
                self._changed.notify_all()

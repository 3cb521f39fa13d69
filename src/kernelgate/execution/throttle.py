"""Takes workers away from a device whose memory runs out, and gives them back once it no longer does.

The rule is that of TCP's congestion control: shrink by a fraction, and grow by one for each round that goes well. So a
few very large cases slow down only their own part of a run, and a device that is always short stays near its limit.
"""

import math
import threading
from collections import Counter

from .process.supervisor import DeviceLease


class MemoryThrottle:
    """Adjusts each lease's number of slots, by how the requests that share its device end."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # How many slots each lease had before memory first ran out on it.
        self._first_slot_counts: dict[DeviceLease, int] = {}
        # How many requests have had enough memory since the lease last ran out of it, or got a slot back.
        self._successes: Counter[DeviceLease] = Counter()

    def record_shortage(self, lease: DeviceLease, slots_before: int) -> bool:
        """Take a quarter of a lease's slots away, as a request that began with `slots_before` ran out of memory.

        A quarter of the first number always stay, since some cases are too large even alone. Return whether the lease
        lost any.
        """
        with self._lock:
            self._successes[lease] = 0
            fewest = math.ceil(self._first_slot_counts.setdefault(lease, slots_before) / 4)
            # Requests that ran out of memory together count once.
            if lease.slots < slots_before or lease.slots <= fewest:
                return False
            lease.slots = max(lease.slots * 3 // 4, fewest)
            return True

    def record_success(self, lease: DeviceLease) -> None:
        """Count a request that had enough memory. After as many as a lease has slots, it gets a lost one back."""
        with self._lock:
            if lease.slots >= self._first_slot_counts.get(lease, 0):
                return
            self._successes[lease] += 1
            if self._successes[lease] >= lease.slots:
                self._successes[lease] = 0
                lease.slots += 1

"""Orders work for the nodes: the longest first, and items that share compiled code on the node that has that code."""

import heapq
import math
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple


class SchedulingHint(NamedTuple):
    """What the scheduler knows of an item of work."""

    # Items of one group share compiled code.
    group: str
    # How long the item took the last time, if it has run before.
    seconds: float | None = None
    # The item's parameters, each with its value. One that its group has not seen is expected to cause a compilation.
    traits: frozenset[str] = frozenset()
    # An item with a higher priority starts first, however long it takes.
    priority: int = 0
    # Whether it is expected to take far longer than most, which counts until it has run once.
    is_slow: bool = False


class WorkQueue:
    """A thread-safe queue that hands each node the index, in `hints`, of the item that it should run next.

    `homes` maps each group to the node that has compiled its code. The queue adds to it, so later queues can reuse it.
    """

    def __init__(self, hints: Sequence[SchedulingHint], slots: int, homes: dict[str, str]) -> None:
        self._order = _order_items(hints, slots)
        self._node_of_group = homes
        self._lock = threading.Lock()
        self._requeued: deque[int] = deque()
        self._is_cancelled = False
        # An item's rank is its position in `_order`. The queues and heaps drop ranks that were taken only lazily.
        self._group_of_rank = [hints[index].group for index in self._order]
        ranks = range(len(self._order))
        self._pending_ranks = set(ranks)
        self._all_ranks = deque(ranks)
        self._unassigned_ranks = deque(ranks)
        self._ranks_by_unassigned_group: defaultdict[str, list[int]] = defaultdict(list)
        self._rank_heap_by_node: defaultdict[str, list[int]] = defaultdict(list)
        for rank, group in enumerate(self._group_of_rank):
            if group in homes:
                self._rank_heap_by_node[homes[group]].append(rank)
            else:
                self._ranks_by_unassigned_group[group].append(rank)

    def __len__(self) -> int:
        """Return the number of items that wait to be handed out."""
        return len(self._pending_ranks) + len(self._requeued)

    def take(self, node: str) -> int | None:
        """Remove and return the index of the item that a node should run next, or None if no item is left."""
        with self._lock:
            if self._requeued:
                return self._requeued.popleft()
            if not self._pending_ranks:
                return None
            rank = self._choose_rank(node)
            self._pending_ranks.remove(rank)
            group = self._group_of_rank[rank]
            if group not in self._node_of_group:
                self._assign_group(group, node)
            return self._order[rank]

    def requeue(self, index: int) -> bool:
        """Queue an item ahead of all that wait, and return True. Return False if the queue has been cancelled."""
        if not self._is_cancelled:
            self._requeued.append(index)
        return not self._is_cancelled

    def cancel(self) -> None:
        """Drop the items that are waiting, and refuse to requeue any."""
        with self._lock:
            self._is_cancelled = True
            self._pending_ranks.clear()
            self._requeued.clear()

    def _assign_group(self, group: str, node: str) -> None:
        """Prefer a node for a `group` of work items that share compiled code, since it is about to compile it."""
        self._node_of_group[group] = node
        for rank in self._ranks_by_unassigned_group.pop(group):
            heapq.heappush(self._rank_heap_by_node[node], rank)

    def _choose_rank(self, node: str) -> int:
        """Return the queue position of the work item that a node should run next, to reuse its compiled code.

        That is the first waiting item whose code this node compiles, or no node yet. If there is none, it is the first
        waiting item: a node helps another rather than idle.
        """
        own_ranks = self._rank_heap_by_node[node]
        while own_ranks and own_ranks[0] not in self._pending_ranks:
            heapq.heappop(own_ranks)
        while self._unassigned_ranks and self._group_of_rank[self._unassigned_ranks[0]] in self._node_of_group:
            self._unassigned_ranks.popleft()
        while self._all_ranks[0] not in self._pending_ranks:
            self._all_ranks.popleft()
        candidates = [ranks[0] for ranks in (own_ranks, self._unassigned_ranks) if ranks]
        return min(candidates, default=self._all_ranks[0])


def _order_items(hints: Sequence[SchedulingHint], slots: int) -> list[int]:
    """Return the indices of work items in the order in which `slots` parallel workers should start them.

    `hints` has each item's priority, last duration and parameters. Higher priorities go first, and then, with several
    workers, the items expected to take longest.
    """
    # Neighbours share compiled code. Kept apart, it is compiled once instead of by every slot at the same time.
    stride = max(math.ceil(len(hints) / slots), 1)
    order = [index for start in range(stride) for index in range(start, len(hints), stride)]
    if slots > 1:
        order = _order_by_expected_time(hints, order, slots)
    return sorted(order, key=lambda index: -hints[index].priority)


def _order_by_expected_time(hints: Sequence[SchedulingHint], order: Sequence[int], slots: int) -> list[int]:
    """Sort the work items' indices in `order`: those that have never run first, then the rest from the longest.

    `hints` has each item's last duration and parameters. One that has never run is expected to compile if it has
    parameter values that are new among the items that share its code. Such items go to the `slots` workers first, and
    any more are mixed with the other new items. Those that are expected to be slow come before them all.
    """
    new_traits = _count_new_traits(hints)
    untimed = [index for index in order if hints[index].seconds is None]
    slow = sorted((index for index in untimed if hints[index].is_slow), key=lambda index: -new_traits[index])
    untimed = [index for index in untimed if not hints[index].is_slow]
    compiling = [index for index in untimed if new_traits[index]]
    compiling.sort(key=lambda index: new_traits[index], reverse=True)
    cached = [index for index in untimed if not new_traits[index]]
    timed = [index for index in order if hints[index].seconds is not None]
    timed.sort(key=lambda index: hints[index].seconds or 0, reverse=True)
    # Compiling is bound by the cores and the rest by the device, so they overlap. The last items must be short.
    middle = _interleave_evenly(compiling[slots:], cached[:-slots])
    return slow + compiling[:slots] + middle + cached[-slots:] + timed


def _count_new_traits(hints: Sequence[SchedulingHint]) -> list[int]:
    """Return, for each work item, how many of its parameter values no earlier item that shares its compiled code has.

    `hints` describes the items. A new value is expected to cause a compilation.
    """
    seen: defaultdict[str, set[str]] = defaultdict(set)
    counts = []
    for hint in hints:
        counts.append(len(hint.traits - seen[hint.group]))
        seen[hint.group] |= hint.traits
    return counts


def _interleave_evenly(*lists: Sequence[int]) -> list[int]:
    """Merge the lists so that each is spread over the whole result, in its own order."""
    relative_position = {}
    for items in lists:
        for position, item in enumerate(items):
            relative_position[item] = position / len(items)
    return sorted(relative_position, key=lambda item: relative_position[item])

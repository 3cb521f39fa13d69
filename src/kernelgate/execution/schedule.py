"""The order in which nodes take work: the longest first, and what shares compiled code on the node that has it."""

import heapq
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple


class Hint(NamedTuple):
    # Items of one group share compiled code.
    group: str
    # How long it took the last time, if there was one.
    seconds: float | None = None
    # Its parameters, each with its value.
    traits: frozenset[str] = frozenset()


class Schedule:
    """Hands out indices into `hints`. `homes` says which node has each group warm, and is kept up to date."""

    def __init__(self, hints: Sequence[Hint], slots: int, homes: dict[str, str]) -> None:
        # Neighbours share compiled code. Kept apart, it is compiled once instead of by every slot at the same time.
        stride = max(-(-len(hints) // slots), 1)
        order = [index for start in range(stride) for index in range(start, len(hints), stride)]
        if slots > 1:
            order = _ordered_for_several_slots(hints, order, slots)
        self._order, self._groups = order, [hints[index].group for index in order]
        self._homes, self._lock = homes, threading.Lock()
        # All of these hold ranks: places in that order.
        self._left = set(range(len(order)))
        self._all, self._homeless = deque(range(len(order))), deque(range(len(order)))
        self._members: defaultdict[str, list[int]] = defaultdict(list)
        self._warm: defaultdict[str, list[int]] = defaultdict(list)
        for rank, group in enumerate(self._groups):
            (self._warm[homes[group]] if group in homes else self._members[group]).append(rank)
        self._returned: deque[int] = deque()
        self._is_given_up = False

    def __len__(self) -> int:
        return len(self._left) + len(self._returned)

    def take(self, node: str) -> int | None:
        with self._lock:
            if self._returned:
                return self._returned.popleft()
            if not self._left:
                return None
            rank = self._best_for(node)
            self._left.remove(rank)
            if (group := self._groups[rank]) not in self._homes:
                self._homes[group] = node
                for member in self._members.pop(group):
                    heapq.heappush(self._warm[node], member)
            return self._order[rank]

    def give_back(self, index: int) -> bool:
        """Say whether it will be handed out again."""
        if not self._is_given_up:
            self._returned.append(index)
        return not self._is_given_up

    def clear(self) -> None:
        with self._lock:
            self._is_given_up = True
            self._left.clear()
            self._returned.clear()

    def _best_for(self, node: str) -> int:
        warm = self._warm[node]
        while warm and warm[0] not in self._left:
            heapq.heappop(warm)
        while self._homeless and self._groups[self._homeless[0]] in self._homes:
            self._homeless.popleft()
        while self._all[0] not in self._left:
            self._all.popleft()
        # A node with nothing of its own left helps another, rather than idle.
        return min([ranks[0] for ranks in (warm, self._homeless) if ranks], default=self._all[0])


def _ordered_for_several_slots(hints: Sequence[Hint], order: Sequence[int], slots: int) -> list[int]:
    """Put what has never run first, and then the rest from the longest. An item with new traits is taken to compile."""
    new_traits = _count_new_traits(hints)
    untimed = [index for index in order if hints[index].seconds is None]
    compiling = sorted(filter(new_traits.__getitem__, untimed), key=new_traits.__getitem__, reverse=True)
    repeating = [index for index in untimed if not new_traits[index]]
    timed = [index for index in order if hints[index].seconds is not None]
    # Compiling is bound by the cores and repeating by the device, so they overlap. The last round must be short.
    mixed = _evenly_mixed(compiling[slots:], repeating[:-slots])
    timed.sort(key=lambda index: hints[index].seconds or 0, reverse=True)
    return compiling[:slots] + mixed + repeating[-slots:] + timed


def _count_new_traits(hints: Sequence[Hint]) -> list[int]:
    """Count each item's traits that no earlier one of its group has."""
    met: defaultdict[str, set[str]] = defaultdict(set)
    counts = []
    for hint in hints:
        counts.append(len(hint.traits - met[hint.group]))
        met[hint.group] |= hint.traits
    return counts


def _evenly_mixed(*lists: Sequence[int]) -> list[int]:
    """Merge the lists so that each is spread over the whole result, in its own order."""
    places = {item: place / len(items) for items in lists for place, item in enumerate(items)}
    return sorted(places, key=places.__getitem__)

"""Finds the pairs of accesses in a program's trace that would race if different threads made them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..threads import AccessKind
from .traces import Step


@dataclass(frozen=True)
class Conflict:
    """Two accesses to the same addresses, whose order decides a value, with no `tl.debug_barrier()` between them."""

    # Each access's index in the trace, and for each address, its index in that access's block.
    first: int
    second: int
    first_elements: np.ndarray
    second_elements: np.ndarray
    # What the load would give, or the two writes would leave in memory, if the second access overtook the first.
    values_if_overtaken: np.ndarray


def find_conflicts(steps: list[Step]) -> list[Conflict]:
    """Return the conflicts among a program's accesses, starting with those whose two accesses are closest."""
    conflicts: list[Conflict] = []
    for _, between_barriers in itertools.groupby(range(len(steps)), key=lambda index: steps[index].barriers_passed):
        for group in _group_by_overlap(steps, list(between_barriers)):
            if len(group) > 1 and any(steps[index].is_write for index in group):
                conflicts += _find_conflicts_among(steps, sorted(group))
    return sorted(conflicts, key=lambda conflict: conflict.second - conflict.first)


def _group_by_overlap(steps: list[Step], indices: list[int]) -> list[list[int]]:
    """Split accesses into groups whose ranges of addresses do not overlap. Most then need no closer look."""
    spans = []
    for index in indices:
        addresses = steps[index].addresses[steps[index].active]
        if addresses.size:
            spans.append((int(addresses.min()), int(addresses.max()), index))
    groups: list[list[int]] = []
    end_of_group = -1
    for lowest, highest, index in sorted(spans):
        if lowest > end_of_group:
            groups.append([])
        groups[-1].append(index)
        end_of_group = max(end_of_group, highest)
    return groups


def _find_conflicts_among(steps: list[Step], indices: list[int]) -> Iterator[Conflict]:
    """Yield the conflicts of each of these accesses with the last write before it, and of each load with the next."""
    # One entry for each element of each access, by address and then by time.
    active = [np.flatnonzero(steps[index].active) for index in indices]
    counts = list(map(len, active))
    addresses = np.concatenate([steps[index].addresses[steps[index].active] for index in indices])
    order = np.argsort(addresses, kind="stable")
    elements = np.concatenate(active)[order]
    step_indices = np.repeat(indices, counts)[order]
    is_write = np.repeat([steps[index].is_write for index in indices], counts)[order]

    earlier, later = _pair_with_nearest_writes(addresses[order], is_write)
    step_pairs = step_indices[earlier] * len(steps) + step_indices[later]
    by_pair = np.argsort(step_pairs, kind="stable")
    distinct_pairs, starts = np.unique(step_pairs[by_pair], return_index=True)
    for pair, entries in zip(distinct_pairs, np.split(by_pair, starts)[1:], strict=True):
        first, second = divmod(int(pair), len(steps))
        if conflict := _make_conflict(steps, first, second, elements[earlier[entries]], elements[later[entries]]):
            yield conflict


def _pair_with_nearest_writes(addresses: np.ndarray, is_write: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each entry with the last write to its address, and each load with the next. The entries are sorted.

    Return the indices of the earlier and of the later entry of each pair.
    """
    writes, loads = np.flatnonzero(is_write), np.flatnonzero(~is_write)
    writes_before = np.searchsorted(writes, loads)
    has_last, has_next = writes_before > 0, writes_before < len(writes)
    earlier = np.concatenate([writes[:-1], writes[writes_before[has_last] - 1], loads[has_next]])
    later = np.concatenate([writes[1:], loads[has_last], writes[writes_before[has_next]]])
    is_same_address = addresses[earlier] == addresses[later]
    return earlier[is_same_address], later[is_same_address]


def _make_conflict(
    steps: list[Step], first: int, second: int, first_elements: np.ndarray, second_elements: np.ndarray
) -> Conflict | None:
    """Return the conflict of two accesses whose given elements share addresses, or None if their order is harmless."""
    earlier, later = steps[first], steps[second]
    are_both_atomic = earlier.site.kind is later.site.kind is AccessKind.ATOMIC
    is_polling = earlier.access.is_volatile or later.access.is_volatile
    if first == second or are_both_atomic or is_polling or earlier.bits_dtype != later.bits_dtype:
        return None

    if not earlier.is_write:
        in_order, if_overtaken = earlier.before[first_elements], later.after[second_elements]
    elif not later.is_write:
        in_order, if_overtaken = later.before[second_elements], earlier.before[first_elements]
    else:
        in_order, if_overtaken = later.after[second_elements], earlier.after[first_elements]
    matters = in_order != if_overtaken
    if _are_blocks_alike(earlier, later):
        # Triton nearly always gives such blocks one layout. Asking would mean compiling every in-place kernel.
        matters &= first_elements != second_elements
    if not matters.any():
        return None
    return Conflict(first, second, first_elements[matters], second_elements[matters], if_overtaken[matters])


def _are_blocks_alike(first: Step, second: Step) -> bool:
    """Return whether two accesses are of blocks of one shape, and not of scalars, which every thread loads."""
    return first.site.shape == second.site.shape != ()

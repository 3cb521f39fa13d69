"""Finds races between the threads of one program.

With no barrier between them, a load races with an earlier write by another thread, and a write races with an earlier
access by another warp. The interpreter shows which accesses meet, and whether their order matters. Only then is the
launch compiled, which shows the threads and the compiler's own barriers.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..threads import CompiledAccess, Site, ThreadMap, warp_of
from . import accesses
from .accesses import Access
from .conflicts import Conflict, find_conflicts
from .programs import AccessId, Launch, Program, around_programs
from .traces import ChangedWrite, SiteFinder, Trace

# A loop makes the same two sites conflict again and again, and judging a conflict costs a replay of its program.
_MOST_TRIES_IN_A_PROGRAM = 2
_MOST_TRIES_IN_A_LAUNCH = 16


@dataclass
class ThreadRace:
    """Two accesses that different threads of a program make to one address, with no barrier between."""

    kernel: str
    num_warps: int
    # The kernel's parameter that holds the address.
    tensor: str
    first: Site
    second: Site
    # If one of the two is a load, a write that depends on their order.
    changed_write: Site | None = None
    # If both write, the elements of the second that the first could overwrite. Whether that matters is not yet known.
    endangered: dict[AccessId, np.ndarray] = field(default_factory=dict)


@dataclass
class ThreadRaces:
    """What was found in the launches of one call."""

    # By their two sites.
    races: dict[tuple[Site, Site], ThreadRace] = field(default_factory=dict)
    # The two sites of a conflict that could not be judged, by the name of the kernel that could not be compiled.
    unjudged: dict[str, tuple[Site, Site]] = field(default_factory=dict)


@contextmanager
def finding_thread_races() -> Iterator[ThreadRaces]:
    """Inside the block, look for races between the threads of each interpreted program. The results do not change."""
    found = ThreadRaces()
    with around_programs(lambda launch: _RaceFinder(launch, found).run_program):
        yield found


@contextmanager
def losing_writes(endangered: dict[AccessId, np.ndarray]) -> Iterator[None]:
    """Inside the block, leave out these elements of these writes, as if an earlier write had landed after them."""

    def run_program(launch: Launch, program: Program) -> None:
        """Run one program of a launch, and mask off the elements that it loses."""
        indices = itertools.count()

        def mask_off_lost_elements(access: Access) -> None:
            """Narrow an access's mask if it is one of the endangered writes."""
            elements = endangered.get(launch.identify(next(indices)))
            if elements is not None and access.mask is not None:
                kept = access.active_elements().astype(bool)
                kept.flat[elements] = False
                access.mask = type(access.mask)(kept, access.mask.dtype)

        with accesses.subscribed(mask_off_lost_elements):
            program()

    with around_programs(lambda launch: partial(run_program, launch)):
        yield


class _RaceFinder:
    """Runs the programs of one launch, and judges the conflicts in each."""

    def __init__(self, launch: Launch, found: ThreadRaces) -> None:
        self._launch = launch
        self._found = found
        self._sites = SiteFinder()
        self._tries: Counter[tuple[Site, Site]] = Counter()

    def run_program(self, program: Program) -> None:
        """Run a program, and add the races in it to those that were found."""
        # Libraries choose a single warp so that its threads keep in step, which nearly always holds.
        if self._launch.num_warps == 1:
            program()
            return
        trace = Trace(program, self._sites)
        tries_in_program: Counter[tuple[Site, Site]] = Counter()
        for conflict in find_conflicts(trace.steps):
            first, second = trace.steps[conflict.first], trace.steps[conflict.second]
            sites = first.site, second.site
            if tries_in_program[sites] == _MOST_TRIES_IN_A_PROGRAM or self._tries[sites] == _MOST_TRIES_IN_A_LAUNCH:
                continue
            tries_in_program[sites] += 1
            self._tries[sites] += 1
            if first.is_write and second.is_write:
                self._judge_two_writes(trace, conflict)
            elif sites not in self._found.races:
                self._judge_load_and_write(trace, conflict)

    def _judge_two_writes(self, trace: Trace, conflict: Conflict) -> None:
        """Note a race if different warps make two writes to one address, in no fixed order."""
        first, second = trace.steps[conflict.first], trace.steps[conflict.second]
        if not first.site.shape and not second.site.shape:  # thread 0 writes every scalar
            return
        layouts = self._list_layouts_if_unordered(trace, conflict)
        if not layouts:
            return
        is_other_warp = np.ones(len(conflict.second_elements), dtype=bool)
        for earlier, later in layouts:
            first_warps = warp_of(earlier.find_owners()[conflict.first_elements])
            is_other_warp &= first_warps != warp_of(later.find_owners()[conflict.second_elements])
        if is_other_warp.any():
            race = self._note_race(trace, conflict)
            race.endangered[self._launch.identify(conflict.second)] = conflict.second_elements[is_other_warp]

    def _judge_load_and_write(self, trace: Trace, conflict: Conflict) -> None:
        """Note a race if a thread loads what another writes, in no fixed order, and writes what depends on it."""
        pair = _LoadAndWrite(trace, conflict)
        if not pair.may_have_effect():  # most conflicts end here, and need no compiling
            return
        layouts = self._list_layouts_if_unordered(trace, conflict)
        threads = self._launch.thread_map
        if not layouts or threads is None:
            return
        changed_writes = [pair.find_changed_write(first, second, threads) for first, second in layouts]
        if all(changed_writes):
            self._note_race(trace, conflict).changed_write = changed_writes[0]

    def _list_layouts_if_unordered(
        self, trace: Trace, conflict: Conflict
    ) -> list[tuple[CompiledAccess, CompiledAccess]]:
        """Return each pair of layouts that a conflict's two accesses may have, or none if a barrier may part them."""
        first, *between, second = (step.site for step in trace.steps[conflict.first : conflict.second + 1])
        threads = self._launch.thread_map
        if threads is None:
            self._found.unjudged.setdefault(self._launch.kernel.fn.__name__, (first, second))
            return []
        if not threads.is_unordered(first, second, set(between)):
            return []
        return list(itertools.product(threads.layouts_of(first), threads.layouts_of(second)))

    def _note_race(self, trace: Trace, conflict: Conflict) -> ThreadRace:
        """Return the race between a conflict's two sites, after adding it to those found if it is new."""
        first, second = trace.steps[conflict.first], trace.steps[conflict.second]
        tensor = self._launch.name_tensor_at(int(first.addresses[conflict.first_elements[0]]))
        race = ThreadRace(self._launch.kernel.fn.__name__, self._launch.num_warps, tensor, first.site, second.site)
        return self._found.races.setdefault((first.site, second.site), race)


class _LoadAndWrite:
    """A conflict between a load and a write, in either order, which replays its program to learn what depends on it."""

    def __init__(self, trace: Trace, conflict: Conflict) -> None:
        self._trace = trace
        self._values_if_overtaken = conflict.values_if_overtaken
        first = trace.steps[conflict.first], conflict.first_elements
        second = trace.steps[conflict.second], conflict.second_elements
        self._is_write_first = trace.steps[conflict.first].is_write
        self._write, self._written = first if self._is_write_first else second
        self._load, self._loaded = second if self._is_write_first else first

    def may_have_effect(self) -> bool:
        """Return whether the order of the two could change what the program writes, whichever threads make them."""
        changes = self._replay(np.ones(len(self._loaded), dtype=bool))
        sites = [self._load.site, self._write.site, *(change.site for change in changes)]
        # Where all is scalar, only what thread 0 does has an effect.
        return bool(changes) and any(site.shape for site in sites)

    def find_changed_write(self, first: CompiledAccess, second: CompiledAccess, threads: ThreadMap) -> Site | None:
        """Return the site of a write that changes if the threads which race with the writer load the other value.

        `first` and `second` give the layouts of the two accesses.
        """
        write, load = (first, second) if self._is_write_first else (second, first)
        writers = write.find_owners()[self._written]
        loaders = load.find_holders_near(writers, self._loaded)
        has_safe_copy = warp_of(loaders) == warp_of(writers)
        if self._is_write_first:
            # Even within a warp, ptxas moves a load above a store if each thread has different addresses in the two.
            has_safe_copy &= loaders == writers
        if not has_safe_copy.all() and (changes := self._replay(~has_safe_copy)):
            return changes[0].site
        if not has_safe_copy.any() or not load.has_copies_in_other_warps:
            return None

        # The other threads' copies are often thrown away, so one of those threads must write what depends on its copy.
        writer = writers[has_safe_copy].max()
        for change in self._replay(has_safe_copy & (writers == writer)):
            layouts = threads.layouts_of(change.site)
            if layouts and all(self._has_own_copy(layout, change, writer) for layout in layouts):
                return change.site
        return None

    def _has_own_copy(self, layout: CompiledAccess, change: ChangedWrite, writer: np.ndarray) -> bool:
        """Return whether a thread that makes a changed write relies on a copy that races with the thread `writer`."""
        users = layout.find_owners()[change.elements]
        if self._is_write_first and not self._load.site.shape:
            return bool((users != writer).any())
        # The threads of a warp may pass a block's elements to each other by shuffles.
        return bool((warp_of(users) != warp_of(writer)).any())

    def _replay(self, chosen: np.ndarray) -> list[ChangedWrite]:
        """Return the writes that change if the order is reversed at the chosen ones of the conflict's addresses."""
        return self._trace.replay(self._load, self._loaded[chosen], self._values_if_overtaken[chosen])

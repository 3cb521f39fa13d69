"""Records the memory accesses of one interpreted program, and replays the program with a load's values altered."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from ....patching import patched
from ..guard import internal
from ..threads import AccessKind, Site
from . import accesses
from .accesses import Access
from .activity import log
from .overflows import find_kernel_frame

# Altered values may prolong a loop without end, so a replay stops after so many accesses beyond the recorded number.
_MOST_EXTRA_STEPS = 256


@dataclass
class Step:
    """One memory access of a program. Its arrays are flat, and hold values as unsigned integers with the same bits."""

    site: Site
    access: Access
    # How many times the program had called `tl.debug_barrier()` before it.
    barriers_passed: int
    # What the memory held before a store, and after an atomic operation.
    overwritten: np.ndarray | None = None
    updated: np.ndarray | None = None

    @property
    def is_write(self) -> bool:
        """Whether it is a store or an atomic operation."""
        return self.site.kind is not AccessKind.LOAD

    @cached_property
    def addresses(self) -> np.ndarray:
        """The address of each element."""
        return np.ravel(self.access.pointers.data)

    @cached_property
    def active(self) -> np.ndarray:
        """Whether each element is accessed, and not masked off."""
        return self.access.active_elements().astype(bool).ravel()

    @cached_property
    def bits_dtype(self) -> np.dtype:
        """The unsigned integer type that is as wide as the elements."""
        element_type = self.access.pointers.get_element_ty()
        return np.dtype(f"u{np.dtype(internal('runtime.interpreter')._get_np_dtype(element_type)).itemsize}")

    @property
    def operand(self) -> np.ndarray:
        """What a store writes, or what an atomic operation combines with the memory."""
        return self._bits_of(self.access.values)

    @property
    def before(self) -> np.ndarray:
        """What the memory held before the access."""
        return self._bits_of(self.access.loaded) if self.overwritten is None else self.overwritten

    @property
    def after(self) -> np.ndarray:
        """What the memory held after a write."""
        return self.operand if self.updated is None else self.updated

    def read_memory(self) -> np.ndarray:
        """Return what the memory holds now, with zeros for the elements that are masked off."""
        zeros = np.zeros(self.addresses.size, self.bits_dtype)
        memory = internal("runtime.interpreter:_interpreter")
        return np.asarray(memory.load(self.addresses, self.active, zeros, self.bits_dtype))

    def _bits_of(self, handle: Any) -> np.ndarray:
        """Return the bits of one of the access's tensors."""
        return np.ravel(np.broadcast_to(handle.data, self.access.pointers.data.shape)).view(self.bits_dtype)


@dataclass(frozen=True)
class ChangedWrite:
    """A store or an atomic operation that a replay made otherwise than the program, or that only one of them made."""

    site: Site
    # The indices of the elements that differ.
    elements: np.ndarray


class SiteFinder:
    """Finds the place in a kernel's source of the access that the interpreter is making."""

    def __init__(self) -> None:
        # By the id of a kernel's code, which the interpreter keeps alive, and the offset of an instruction in it.
        self._places: dict[tuple[int, int], tuple[str, range]] = {}

    def find(self, access: Access) -> Site:
        """Return the site of an access. Only a subscriber to that access may call this."""
        frame = find_kernel_frame()
        key = id(frame.f_code), frame.f_lasti
        if key not in self._places:
            self._places[key] = Path(frame.f_code.co_filename).name, _lines_of_running_call(frame)
        pointers = access.pointers.data
        return Site(access.kind, *self._places[key], shape=pointers.shape if pointers.size > 1 else ())


class Trace:
    """The memory accesses of one program. Creating it runs the program."""

    def __init__(self, program: Callable[[], object], sites: SiteFinder) -> None:
        self._program = program
        self._sites = sites
        self._barriers_passed = 0
        self.steps: list[Step] = []
        builder_class = internal("runtime.interpreter:InterpreterBuilder")
        with accesses.subscribed(self._record), patched(builder_class, create_barrier=self._count_barrier):
            program()

    def replay(self, load: Step, elements: np.ndarray, values: np.ndarray) -> list[ChangedWrite]:
        """Run the program again, with `load` giving `values` for those `elements`, and return the writes that change.

        The replay touches none of the program's memory, so it is safe whatever addresses the values lead to.
        """
        altered = load.before.copy()
        altered[elements] = values
        replay = _Replay(self.steps, self._sites, load, altered)
        with accesses.subscribed_alone(replay.redirect), patched(log, statements=None, unsupported_reason=None):
            try:
                self._program()
            except Exception as error:
                if _is_caused_by_time_limit(error):
                    raise
                return replay.changes  # it ran too long, or the altered values broke one of its assertions
        return replay.changes + replay.list_writes_not_made()

    def _count_barrier(self) -> None:
        """Replace the interpreter's `tl.debug_barrier()`, which does nothing."""
        self._barriers_passed += 1

    def _record(self, access: Access) -> None:
        """Add an access that is about to be made to the trace."""
        step = Step(self._sites.find(access), access, self._barriers_passed)
        self.steps.append(step)
        if access.kind is AccessKind.STORE:
            step.overwritten = step.read_memory()
        elif access.kind is AccessKind.ATOMIC:
            access.on_loaded = lambda _: setattr(step, "updated", step.read_memory())


class _Replay:
    """Serves a program's accesses from a recording, and compares its writes with the recorded ones."""

    def __init__(self, steps: list[Step], sites: SiteFinder, altered_load: Step, altered_values: np.ndarray) -> None:
        self._sites = sites
        self._altered_load, self._altered_values = altered_load, altered_values
        self._steps_left = len(steps) + _MOST_EXTRA_STEPS
        # Accesses are paired with the record site by site, so that a branch which goes otherwise shifts no others.
        self._recorded: dict[Site, list[Step]] = defaultdict(list)
        for step in steps:
            self._recorded[step.site].append(step)
        self._visits: Counter[Site] = Counter()
        # Stands in for the memory during one access.
        self._buffer = np.empty(0)
        self.changes: list[ChangedWrite] = []

    def redirect(self, access: Access) -> None:
        """Point an access at a buffer that holds what it should find, and note how a write differs from the record."""
        self._steps_left -= 1
        if self._steps_left < 0:
            raise RuntimeError("the replay does not end")
        step = Step(self._sites.find(access), access, barriers_passed=0)
        recorded = self._take_recorded(step.site)
        if step.is_write:
            self._note_change(step.site, _find_differences(step, recorded))
        self._buffer = self._values_for(step, recorded)
        offsets = np.arange(self._buffer.size, dtype=np.uint64) * np.uint64(self._buffer.itemsize)
        addresses = (offsets + np.uint64(self._buffer.ctypes.data)).reshape(access.pointers.data.shape)
        access.pointers = type(access.pointers)(addresses, access.pointers.dtype)

    def list_writes_not_made(self) -> list[ChangedWrite]:
        """Return the recorded writes that the finished replay never reached."""
        missed = [step for site, steps in self._recorded.items() for step in steps[self._visits[site] :]]
        return [
            ChangedWrite(step.site, np.flatnonzero(step.active))
            for step in missed
            if step.is_write and step.active.any()
        ]

    def _take_recorded(self, site: Site) -> Step | None:
        """Return the next recorded access at a site, or None if the program made no more there."""
        visit = self._visits[site]
        self._visits[site] += 1
        steps = self._recorded.get(site, [])
        return steps[visit] if visit < len(steps) else None

    def _values_for(self, step: Step, recorded: Step | None) -> np.ndarray:
        """Return a new array of what an access should find in memory.

        An address that the program did not access there is taken to hold another value than the one that it did.
        """
        if recorded is None or recorded.bits_dtype != step.bits_dtype:
            return np.zeros(step.addresses.size, step.bits_dtype)
        values = self._altered_values if recorded is self._altered_load else recorded.before
        is_same_place = recorded.active & (recorded.addresses == step.addresses)
        return np.where(is_same_place, values, values == 0).astype(step.bits_dtype)

    def _note_change(self, site: Site, differs: np.ndarray) -> None:
        """Remember which elements of a write differ from the record, if any do."""
        if differs.any():
            self.changes.append(ChangedWrite(site, np.flatnonzero(differs)))


def _find_differences(write: Step, recorded: Step | None) -> np.ndarray:
    """Return whether each element of a write has another mask, address or value than in the recorded write."""
    if recorded is None:
        return write.active
    differs = (write.addresses != recorded.addresses) | (write.operand != recorded.operand)
    return np.asarray((write.active != recorded.active) | (write.active & differs))


def _lines_of_running_call(frame: FrameType) -> range:
    """Return the source lines that the call which a frame is making spans."""
    first, last, *_ = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    first = first or frame.f_lineno
    return range(first, (last or first) + 1)


def _is_caused_by_time_limit(error: BaseException | None) -> bool:
    """Return whether an exception is a timeout, or the interpreter's wrapping of one."""
    return error is not None and (isinstance(error, TimeoutError) or _is_caused_by_time_limit(error.__cause__))

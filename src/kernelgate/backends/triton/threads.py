"""Reads from a compiled kernel which thread makes each access to global memory, and where the threads wait for all.

Triton's interpreter knows neither, since its compiler chooses the layouts and inserts barriers of its own.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from .guard import internal

# So many of the lowest bits of a thread's number give its lane in its warp.
_LANE_BITS = 5


class AccessKind(StrEnum):
    """Whether a memory access reads, writes, or is atomic."""

    LOAD = "load"
    STORE = "store"
    ATOMIC = "atomic operation"


_IR_KINDS = {
    "tt.load": AccessKind.LOAD,
    "tt.store": AccessKind.STORE,
    "tt.atomic_rmw": AccessKind.ATOMIC,
    "tt.atomic_cas": AccessKind.ATOMIC,
}
_IR_ACCESS = re.compile(r"^\s*(?:%\S+ = )?tt\.(?:load|store|atomic_rmw|atomic_cas) .*loc\((#loc\d*)\)$", re.M)
_IR_LOCATION_ALIAS = re.compile(r"^(#loc\d*) = (.*)$", re.M)
_IR_LOCATION_PART = re.compile(r'"(?P<file>[^"]*)":(?P<line>\d+):|(?P<alias>#loc\d*)')
_IR_SHAPE = re.compile(r"tensor<((?:\d+x)+)")

_PTX_KINDS = {"ld": AccessKind.LOAD, "st": AccessKind.STORE, "atom": AccessKind.ATOMIC, "red": AccessKind.ATOMIC}
_PTX_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+(?:"[^"]*"\s+)?"([^"]*)"', re.M)
_PTX_LOCATION = re.compile(r"\.loc\s+(\d+)\s+(\d+)")
_PTX_LABEL = re.compile(r"(\$L__BB\w+):")
_PTX_JUMP = re.compile(r"(?P<predicate>@\S+\s+)?(?:bra(?:\.uni)?\s+(?P<label>\$L__BB\w+)|ret;)")
_PTX_ACCESS = re.compile(r"(?:@\S+\s+)?(ld|st|atom|red)\S*\.global")
# A function that was not inlined may hold a barrier. `bar.warp.sync` waits only for one warp.
_PTX_BARRIER = re.compile(r"(?:@\S+\s+)?(bar\.(?!warp)|barrier\.|mbarrier\.|call\b)")


class Site(NamedTuple):
    """A load, store or atomic operation in a kernel's source."""

    kind: AccessKind
    # Only the file's name, since a cached kernel has the paths of whichever checkout compiled it.
    file: str
    lines: range
    # The shape of its block. That of a scalar is ().
    shape: tuple[int, ...]

    def __str__(self) -> str:
        """Return the file and the line at which the operation begins."""
        return f"{self.file}:{self.lines.start}"


class CompiledAccess(Struct, frozen=True):
    """A load, store or atomic operation in the compiler's IR, with its layout.

    The layout is linear. Each bit of a thread's number, and of a register's, stands for an index into the flattened
    block. A register of a thread holds the element whose index is the XOR of those that their set bits stand for.
    """

    kind: AccessKind
    file: str
    line: int
    shape: tuple[int, ...]
    register_bits: tuple[int, ...] = ()
    # Empty for a scalar.
    thread_bits: tuple[int, ...] = ()

    def find_owners(self) -> np.ndarray:
        """Return for each element the lowest thread that holds it. That thread alone stores it, and all load it."""
        elements = np.zeros(1, dtype=np.int64)
        for index in (*self.register_bits, *self.thread_bits):
            elements = np.concatenate([elements, elements ^ index])
        _, first_holders = np.unique(elements, return_index=True)
        return first_holders >> len(self.register_bits)

    @property
    def has_copies_in_other_warps(self) -> bool:
        """Whether several warps hold each element, as they do a scalar or a block with too few elements for all."""
        return not self.shape or not all(self.thread_bits[_LANE_BITS:])

    def find_holders_near(self, threads: np.ndarray, elements: np.ndarray) -> np.ndarray:
        """Return for each of `elements`, of the threads that hold it, the one nearest to the matching one of `threads`.

        That is the thread itself if it holds the element, and otherwise one of its warp if there is any.
        """
        significant_bits = sum(1 << bit for bit, index in enumerate(self.thread_bits) if index)
        return np.asarray(self.find_owners()[elements] | (threads & ~significant_bits))


class CompiledThreads(Struct, frozen=True):
    """The memory accesses and the PTX of a compiled kernel."""

    accesses: list[CompiledAccess]
    ptx: str


def warp_of(threads: np.ndarray) -> np.ndarray:
    """Return the number of each thread's warp."""
    return threads >> _LANE_BITS


def describe_threads(compiled: Any) -> CompiledThreads:
    """Return the memory accesses and the PTX of a kernel that was compiled for an NVIDIA GPU.

    The accesses are left out if its warps do not all run the same code, or lie in several thread blocks.
    """
    if "ttg.warp_specialize" in compiled.asm["ttgir"] or compiled.metadata.num_ctas > 1:
        return CompiledThreads([], "")
    return CompiledThreads(list(_read_accesses(compiled)), compiled.asm["ptx"])


class ThreadMap:
    """Answers questions about the threads of a compiled kernel, in terms of its source."""

    def __init__(self, compiled: CompiledThreads) -> None:
        self._accesses = compiled.accesses
        self._instructions = list(_read_instructions(compiled.ptx))
        self._successors = _find_successors(self._instructions)
        self._predecessors = defaultdict(list)
        for index, successors in self._successors.items():
            for successor in successors:
                self._predecessors[successor].append(index)

    def layouts_of(self, site: Site) -> list[CompiledAccess]:
        """Return the compiled accesses that may be the one at `site`, one for each layout.

        There is none if the compiler dropped the access, or made an asynchronous copy of it.
        """
        by_layout = {
            (access.register_bits, access.thread_bits): access
            for access in self._accesses
            if access.shape == site.shape and _is_at(access, site)
        }
        return list(by_layout.values())

    def is_unordered(self, first: Site, second: Site, between: Collection[Site]) -> bool:
        """Return whether control can pass from one access to another, and meets no barrier whichever way it takes.

        `between` has the sites that the program passed on its way. Unless it includes the two themselves, a way that
        passes one of them again, as round a loop, does not count.
        """
        starts, ends = self._instructions_at(first), self._instructions_at(second)
        stops = starts | ends
        for site in between:
            stops -= self._instructions_at(site)
        after_first = _reach(starts, self._successors, stops)
        before_second = _reach(ends, self._predecessors, stops)
        if after_first.isdisjoint(ends):
            return False
        return not any(self._instructions[index].is_barrier for index in after_first & before_second)

    def _instructions_at(self, site: Site) -> set[int]:
        """Return the indices of the instructions that may make the access at `site`."""
        return {index for index, instruction in enumerate(self._instructions) if _is_at(instruction, site)}


@dataclass(frozen=True)
class _Instruction:
    """A PTX instruction that bears on the order of accesses: an access, a barrier, a label or a jump."""

    kind: AccessKind | None = None
    file: str = ""
    line: int = 0
    is_barrier: bool = False
    label: str | None = None
    jumps_to: str | None = None
    falls_through: bool = True


def _is_at(access: CompiledAccess | _Instruction, site: Site) -> bool:
    """Return whether a compiled access is of the site's kind, and comes from its lines."""
    return access.kind == site.kind and access.line in site.lines and access.file == site.file


def _read_accesses(compiled: Any) -> Iterator[CompiledAccess]:
    """Yield each load, store and atomic operation in a compiled kernel's IR, with its layout and its source line."""
    ir = internal("_C.libtriton:ir")
    context = ir.context()
    ir.load_dialects(context)
    internal("compiler.compiler:make_backend")(compiled.metadata.target).load_dialects(context)
    builder = internal("_C.libtriton:gluon_ir.GluonOpBuilder")(context)
    [path] = [path for name, path in compiled.metadata_group.items() if name.endswith(".ttgir")]
    module = ir.parse_mlir_module(path, context)
    everything: list[Any] = []
    module.walk(everything.append)
    operations = [operation for operation in everything if operation.get_name() in _IR_KINDS]

    # Triton's bindings give no operation's location, so those come from the text, which has the same order.
    text = compiled.asm["ttgir"]
    aliases = dict(_IR_LOCATION_ALIAS.findall(text))
    for operation, alias in zip(operations, _IR_ACCESS.findall(text), strict=True):
        place = (_IR_KINDS[operation.get_name()], *_resolve_location(alias, aliases))
        pointers = operation.get_operand(0)
        sizes = _IR_SHAPE.match(str(pointers.get_type()))
        shape = tuple(map(int, sizes[1].split("x")[:-1])) if sizes else ()
        if math.prod(shape) == 1:
            yield CompiledAccess(*place, shape=())
            continue
        layout = builder.to_linear_layout(builder.get_gluon_layout_from_tensor(pointers)._to_ir(builder), shape)
        register_bits = _flatten(layout.reg_bases, shape)
        yield CompiledAccess(*place, shape, register_bits, _flatten([*layout.lane_bases, *layout.warp_bases], shape))


def _flatten(coordinates: list[list[int]], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the index into a flattened block of each element whose coordinates are given."""
    return tuple(int(np.ravel_multi_index(element, shape)) for element in coordinates)


def _resolve_location(alias: str, aliases: Mapping[str, str]) -> tuple[str, int]:
    """Return the file's name and the line of a location in the IR. For inlined code, they are the callee's."""
    part = _IR_LOCATION_PART.search(aliases[alias])
    if part is None:
        return "", 0
    if part["alias"]:
        return _resolve_location(part["alias"], aliases)
    return Path(part["file"]).name, int(part["line"])


def _read_instructions(ptx: str) -> Iterator[_Instruction]:
    """Yield the accesses, barriers, labels and jumps of a kernel's PTX, in order."""
    files = {number: Path(path).name for number, path in _PTX_FILE.findall(ptx)}
    file, line = "", 0
    is_inline_assembly = False
    for text in map(str.strip, ptx.splitlines()):
        if text in ("// begin inline asm", "// end inline asm"):
            is_inline_assembly = "begin" in text
        elif location := _PTX_LOCATION.match(text):
            if not is_inline_assembly:  # there, Triton 3.9 adds the assembly's own line numbers to the source's
                file, line = files.get(location[1], ""), int(location[2])
        elif access := _PTX_ACCESS.match(text):
            yield _Instruction(_PTX_KINDS[access[1]], file, line)
        elif _PTX_BARRIER.match(text):
            yield _Instruction(is_barrier=True)
        elif label := _PTX_LABEL.match(text):
            yield _Instruction(label=label[1])
        elif jump := _PTX_JUMP.match(text):
            yield _Instruction(jumps_to=jump["label"], falls_through=bool(jump["predicate"]))


def _find_successors(instructions: list[_Instruction]) -> dict[int, list[int]]:
    """Return, for each instruction's index, the indices of those that can run next."""
    labels = {instruction.label: index for index, instruction in enumerate(instructions) if instruction.label}
    successors: dict[int, list[int]] = defaultdict(list)
    for index, instruction in enumerate(instructions):
        if instruction.falls_through and index + 1 < len(instructions):
            successors[index].append(index + 1)
        if instruction.jumps_to:
            successors[index].append(labels[instruction.jumps_to])
    return successors


def _reach(starts: set[int], edges: Mapping[int, list[int]], stops: set[int]) -> set[int]:
    """Return the nodes that lie one or more edges from `starts`. A path ends at any of `stops`."""
    reached: set[int] = set()
    pending = list(starts)
    while pending:
        for node in edges.get(pending.pop(), ()):
            if node not in reached:
                reached.add(node)
                if node not in stops:
                    pending.append(node)
    return reached

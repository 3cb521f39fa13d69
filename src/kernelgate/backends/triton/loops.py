"""Reads from a kernel's PTX what its loops do that a GPU is slow at."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_LABEL = re.compile(r"^(\$\w+):", re.M)
_BRANCH = re.compile(r"\bbra(?:\.uni)?\s+(\$\w+)")
_LOAD = re.compile(r"\bld\.global\S*")
_WIDE = re.compile(r"\.(v[248]\.\w32|v[24]\.\w64|v8\.\w16)$")
_ASYNCHRONOUS = re.compile(r"\bcp\.async\.(ca|cg|bulk\.tensor)")
TENSOR_CORES = re.compile(r"wgmma\.mma_async|mma\.sync|tcgen05\.mma")
# Each of these is a subroutine, or runs at a fraction of float32's rate.
_SLOW_MATH = re.compile(r"\b(div|sqrt|rcp)\.rn(\.ftz)?\.f32|\b(add|sub|mul|fma|div|sqrt)(\.r\w)?\.f64")


class Loops(NamedTuple):
    # The instructions that load 8 bytes or fewer.
    narrow_loads: int
    # Whether the loops that feed tensor cores load ahead. None if no loop does both.
    pipelined: bool | None
    slow_math: bool


def loops_of(ptx: str) -> Loops:
    bodies = list(_outermost(ptx))
    inside = "".join(bodies)
    feeding = [it for it in bodies if TENSOR_CORES.search(it) and (_LOAD.search(it) or _ASYNCHRONOUS.search(it))]
    return Loops(
        narrow_loads=sum(not _WIDE.search(load) for load in _LOAD.findall(inside)),
        pipelined=any(map(_ASYNCHRONOUS.search, feeding)) if feeding else None,
        slow_math=bool(_SLOW_MATH.search(inside)),
    )


def _outermost(ptx: str) -> Iterator[str]:
    """Yield the text from each label to the last branch back to it. Loops that overlap are given as one."""
    labels = {found[1]: found.start() for found in _LABEL.finditer(ptx)}
    spans = sorted((labels.get(it[1], it.end()), it.end()) for it in _BRANCH.finditer(ptx))
    start = end = 0
    for first, last in (span for span in spans if span[0] < span[1]):
        if first > end:
            yield from [ptx[start:end]] if end else []
            start = first
        end = max(end, last)
    yield from [ptx[start:end]] if end else []

"""Reads a compiled kernel's PTX: hashes it, and finds the instructions that bear on the kernel's speed."""

import hashlib
import os
import re
from typing import Any, NamedTuple

# Paths and line numbers, which differ between two copies of the same code.
_DEBUG_INFORMATION = re.compile(r"^\s*\.section\s+\.debug.*|^\s*(\.loc|\.file|//|\$L__tmp)[^\n]*\n", re.M | re.S)
_LABEL = re.compile(r"^(\$\w+):", re.M)
_BRANCH = re.compile(r"\bbra(?:\.uni)?\s+(\$\w+)")
_LOAD = re.compile(r"\bld\.global\S*")
_WIDE_SUFFIX = re.compile(r"\.(v[248]\.\w32|v[24]\.\w64|v8\.\w16)$")
_WIDE_LOAD_OR_COPY = re.compile(r"ld\.global\S*\.(v4\.\w32|v2\.\w64|v8\.)|cp\.async")
_ASYNC_COPY = re.compile(r"\bcp\.async\.(ca|cg|bulk\.tensor)")
_TENSOR_CORES = re.compile(r"wgmma\.mma_async|mma\.sync|tcgen05\.mma")
_TF32_PRODUCT = re.compile(r"mma\S*(\.|::)tf32")
# Each of these is a subroutine, or runs at a fraction of float32's rate.
_SLOW_MATH = re.compile(r"\b(div|sqrt|rcp)\.rn(\.ftz)?\.f32|\b(add|sub|mul|fma|div|sqrt)(\.r\w)?\.f64")

# By Triton's own hash of each compiled kernel.
_code_hashes: dict[str, str] = {}


class LoopCosts(NamedTuple):
    """What a kernel's loops do that a GPU is slow at."""

    # The instructions that load 8 bytes or fewer.
    narrow_loads: int
    # Whether the loops that feed tensor cores load ahead. None if no loop both loads and uses tensor cores.
    pipelined: bool | None
    slow_math: bool


def code_hash(compiled: Any) -> str:
    """Return a short hash of a compiled kernel's PTX, which ignores file paths and line numbers."""
    if compiled.hash not in _code_hashes:
        code = _DEBUG_INFORMATION.sub("", compiled.asm.get("ptx", compiled.hash))
        _code_hashes[compiled.hash] = short_hash(code)
    return _code_hashes[compiled.hash]


def describe_ptxas_options(compiled: Any) -> tuple[str | None, ...]:
    """Return the options and the variables by which ptxas makes other machine code of the same PTX."""
    return getattr(compiled.metadata, "ptx_options", None), *map(os.environ.get, ("PTXAS_OPTIONS", "DISABLE_PTXAS_OPT"))


def short_hash(text: str) -> str:
    """Return the first eight hex digits of a text's SHA-256."""
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def has_tf32_products(ptx: str) -> bool:
    """Return whether the PTX multiplies matrices in TF32."""
    return bool(_TF32_PRODUCT.search(ptx))


def has_tensor_core_products(ptx: str) -> bool:
    """Return whether the PTX multiplies matrices on tensor cores."""
    return bool(_TENSOR_CORES.search(ptx))


def has_wide_loads(ptx: str) -> bool:
    """Return whether the PTX has a vectorised load of 16 bytes or more, or an asynchronous copy."""
    return bool(_WIDE_LOAD_OR_COPY.search(ptx))


def analyse_loops(ptx: str) -> LoopCosts:
    """Return what slows a kernel's loops, from its PTX, as the named tuple (narrow_loads, pipelined, slow_math).

    These are the number of loads of 8 bytes or fewer, whether loops that feed tensor cores load ahead (None without
    such loops), and whether any loop uses float64, or exactly rounded division or square roots.
    """
    bodies = _outermost_loops(ptx)
    all_bodies = "".join(bodies)
    loading = [body for body in bodies if _LOAD.search(body) or _ASYNC_COPY.search(body)]
    feeding_tensor_cores = [body for body in loading if has_tensor_core_products(body)]
    return LoopCosts(
        narrow_loads=sum(not _WIDE_SUFFIX.search(load) for load in _LOAD.findall(all_bodies)),
        pipelined=any(map(_ASYNC_COPY.search, feeding_tensor_cores)) if feeding_tensor_cores else None,
        slow_math=bool(_SLOW_MATH.search(all_bodies)),
    )


def _outermost_loops(ptx: str) -> list[str]:
    """Return the text of each loop, from a label to the last branch back to it. Loops that overlap are merged."""
    labels = {label[1]: label.start() for label in _LABEL.finditer(ptx)}
    jumps = sorted((labels.get(branch[1], branch.end()), branch.end()) for branch in _BRANCH.finditer(ptx))
    loops: list[list[int]] = []
    for start, end in jumps:
        if start >= end:  # a jump forwards
            continue
        if loops and start <= loops[-1][1]:
            loops[-1][1] = max(loops[-1][1], end)
        else:
            loops.append([start, end])
    return [ptx[start:end] for start, end in loops]

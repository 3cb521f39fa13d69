"""Copied into a project's kernels: makes the last program of a launch wait, for as long as a table says."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

TABLE = Path(__file__).with_suffix(".json")
cycles: dict[str, int] = json.loads(TABLE.read_text()) if TABLE.exists() else {}
last_launch: dict[str, str] = {}


def cycles_for(kernel: str) -> Callable[[dict[str, Any]], int]:
    def look_up(arguments: dict[str, Any]) -> int:
        tensors = [(*each.shape, each.itemsize) for each in arguments.values() if isinstance(each, torch.Tensor)]
        last_launch[kernel] = f"{kernel} {tensors}"
        return cycles.get(last_launch[kernel], 0) // 16 * 16  # so that every value shares one specialisation

    return look_up


@triton.jit
def _clock() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def idle(count: tl.tensor) -> None:
    if tl.program_id(0) == tl.num_programs(0) - 1:
        start = _clock()
        while _clock() - start < count:
            pass

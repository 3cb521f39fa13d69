"""Tile shapes and launches for HSTU. Shapes follow from dtype, head size and GPU, so no length recompiles."""

from typing import Any, Literal

import torch

from .._compiling import opaque_to_compiler
from .._launch import device_of, next_power_of_2
from .._packed.host import (
    fits_large_tiles,
    outer_strides,
    uses_tf32,
    with_dense_rows,
)
from .._packed.plan import plan_tiles
from .._packed.tiles import Tiling
from .backward import hstu_backward_kv, hstu_backward_q
from .forward import hstu_forward

Pass = Literal["forward", "q", "kv"]

# By the larger head size. Two programs on a multiprocessor let one use the tensor cores while the other takes SiLUs.
_LARGE_16_BIT: dict[int, dict[Pass, Tiling]] = {
    64: {"forward": Tiling(128, 64, 8, 3, 128), "q": Tiling(64, 64, 4, 3), "kv": Tiling(64, 64, 4, 3)},
    128: {"forward": Tiling(128, 32, 8, 4, 128), "q": Tiling(128, 32, 8, 3, 128), "kv": Tiling(64, 32, 4, 5)},
    256: {"forward": Tiling(64, 32, 4, 3), "q": Tiling(32, 32, 8, 2), "kv": Tiling(32, 32, 8, 2)},
}
# These fit in 99 KB of shared memory.
_SMALL_16_BIT = {64: Tiling(64, 64, 4, 2), 128: Tiling(64, 32, 4, 2), 256: Tiling(32, 32, 8, 2)}
_FP32 = {64: Tiling(32, 32, 8, 2), 128: Tiling(32, 16, 8, 2), 256: Tiling(16, 16, 8, 1)}


def _tiling(which: Pass, q: torch.Tensor, v: torch.Tensor) -> Tiling:
    size = next_power_of_2(max(q.shape[2], v.shape[2], 64))
    if q.dtype == torch.float32:
        return _FP32[size]
    return _LARGE_16_BIT[size][which] if fits_large_tiles(q.device) else _SMALL_16_BIT[size]


def _constants(tiling: Tiling, q: torch.Tensor, v: torch.Tensor, mask: list[int]) -> dict[str, Any]:
    causal, window, context, _ = mask
    return {
        "D": q.shape[2],
        "V": v.shape[2],
        "OWNED": tiling.owned,
        "STREAMED": tiling.streamed,
        "PLAIN": bool(causal and not window and not context),
        "TF32": uses_tf32(q),
        **tiling.launch_options(),
    }


def _empty_output(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
    return q.new_empty((q.shape[0], q.shape[1], v.shape[2]))


@opaque_to_compiler("hstu_forward", fake=_empty_output)
def forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    targets: torch.Tensor | None,
    alpha: float,
    scale: float,
    mask: list[int],
    longest_first: bool,
    delta: int,
) -> torch.Tensor:
    """`mask` is (causal, window, context, min_full). With `delta` = 0, q holds whole sequences."""
    out = _empty_output(q, k, v)
    if out.numel() == 0:
        return out
    q, k, v = with_dense_rows(q, k, v)
    tokens, heads, _ = k.shape
    tiling = _tiling("forward", q, v)
    with device_of(q):
        plan = plan_tiles(
            tokens, tiling.owned, offsets=offsets, targets=targets, longest_first=longest_first, fixed_rows=delta
        )
        hstu_forward[(len(plan) * heads,)](
            plan,
            q,
            k,
            v,
            out,
            *outer_strides(q, k, v),
            heads,
            delta,
            alpha,
            scale,
            *mask,
            **_constants(tiling, q, v, mask),
        )
    return out


def _empty_gradients(
    wants_q: bool, wants_kv: bool, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return (
        q.new_empty(q.shape if wants_q else 0),
        k.new_empty(k.shape if wants_kv else 0),
        v.new_empty(v.shape if wants_kv else 0),
    )


@opaque_to_compiler("hstu_backward", fake=_empty_gradients)
def backward(
    wants_q: bool,
    wants_kv: bool,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dout: torch.Tensor,
    offsets: torch.Tensor,
    targets: torch.Tensor | None,
    alpha: float,
    scale: float,
    mask: list[int],
    longest_first: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradients of q, k and v; those not wanted have no elements."""
    dq, dk, dv = _empty_gradients(wants_q, wants_kv, q, k, v)
    if q.numel() == 0:
        return dq, dk, dv
    operands = with_dense_rows(q, k, v, dout)
    tokens, heads, _ = q.shape
    scalars = (*outer_strides(*operands), heads, alpha, scale, *mask)
    plans: dict[int, torch.Tensor] = {}  # passes that own equally many rows share one

    def run(which: Pass, kernel: Any, *gradients: torch.Tensor) -> None:
        tiling = _tiling(which, q, v)
        if (rows := tiling.owned) not in plans:
            plans[rows] = plan_tiles(tokens, rows, offsets=offsets, targets=targets, longest_first=longest_first)
        plan = plans[rows]
        kernel[(len(plan) * heads,)](plan, *operands, *gradients, *scalars, **_constants(tiling, q, v, mask))

    with device_of(q):
        if wants_q:
            run("q", hstu_backward_q, dq)
        if wants_kv:
            run("kv", hstu_backward_kv, dk, dv)
    return dq, dk, dv

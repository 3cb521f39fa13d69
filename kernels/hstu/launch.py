"""Tile shapes and launches for HSTU. Shapes follow from dtype, head size and GPU, so no length recompiles."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from .._compiling import opaque_to_compiler
from .._launch import next_power_of_2
from .._packed import hopper
from .._packed.host import (
    allows_tf32,
    fits_large_tiles,
    is_fit_to_load,
    made_fit_to_load,
    outer_strides,
    suits_hopper_kernels,
)
from .._packed.plan import Planner
from .._packed.tiles import Tiling
from .._prepared import Launch, once_for_each_form
from .backward import hstu_backward_kv, hstu_backward_q
from .forward import hstu_forward
from .hopper import hstu_backward_on_hopper, hstu_forward_on_hopper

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
_ON_HOPPER: dict[Pass, hopper.Staging] = {
    "forward": hopper.Staging(streamed=128, buffers=4, jobs=2),
    "q": hopper.Staging(streamed=64, buffers=8, jobs=1),
    "kv": hopper.Staging(streamed=64, buffers=8, jobs=1),
}
# Few queries share each key, so the keys come from DRAM, and more copies under way hide that better.
_DELTA_ON_HOPPER = hopper.Staging(streamed=64, buffers=8, jobs=2)
_PORTABLE = {"forward": hstu_forward, "q": hstu_backward_q, "kv": hstu_backward_kv}


def _tiling(which: Pass, q: torch.Tensor, v: torch.Tensor) -> Tiling:
    size = next_power_of_2(max(q.shape[2], v.shape[2], 64))
    if q.dtype == torch.float32:
        return _FP32[size]
    return _LARGE_16_BIT[size][which] if fits_large_tiles(q.device) else _SMALL_16_BIT[size]


class _Prepared:
    """One pass, for operands of one form: q, k and v, and in a backward pass dout."""

    def __init__(
        self, which: Pass, operands: Sequence[torch.Tensor], batch: int, options: tuple[Any, ...], delta: int
    ) -> None:
        (q, k, v, *_), (alpha, scale, longest_first, *mask) = operands, options
        tiling, staging, heads = _tiling(which, q, v), _DELTA_ON_HOPPER if delta else _ON_HOPPER[which], q.shape[1]
        causal, window, context, _ = mask
        is_plain, is_on_hopper = bool(causal and not window and not context), suits_hopper_kernels(*operands)
        self.rows = hopper.JOB_ROWS.value if is_on_hopper else tiling.owned
        self.plan = Planner(batch, len(k), self.rows, longest_first, delta)
        scalars, jobs = (heads, *[delta] * (which == "forward"), alpha, scale, *mask), self.plan.slots * heads
        # How many rows of each operand the copy engine takes at once.
        self._copied_rows: tuple[int, ...] = ()
        if is_on_hopper:
            own, other = hopper.OWN_ROWS.value, staging.streamed
            self._copied_rows = (other, own, own, other) if which == "kv" else (own, other, other, own)
            kernel = hstu_forward_on_hopper if which == "forward" else hstu_backward_on_hopper
            rest = *[None] * (which == "q"), self.plan.slots, *scalars, is_plain, *staging[1:]
            self._launch = Launch(kernel, hopper.programs_for(q.device, jobs), *rest)
        else:
            constants = q.shape[2], v.shape[2], tiling.owned, tiling.streamed, is_plain, allows_tf32(q)
            strides = outer_strides(*operands)
            self._launch = Launch(_PORTABLE[which], jobs, *strides, *scalars, *constants, **tiling.launch_options())

    def __call__(self, plan: torch.Tensor, operands: Sequence[torch.Tensor], *results: torch.Tensor) -> None:
        self._launch(
            plan, *(map(hopper.descriptor, operands, self._copied_rows) if self._copied_rows else operands), *results
        )


@once_for_each_form
def _prepare(
    which: Pass, batch: int, options: tuple[Any, ...], delta: int, _allows_tf32: bool, *operands: torch.Tensor
) -> _Prepared | None:
    """None says that an operand must be copied first."""
    return _Prepared(which, operands, batch, options, delta) if all(map(is_fit_to_load, operands)) else None


def _prepared(
    which: Pass, operands: list[torch.Tensor], offsets: torch.Tensor, options: tuple[Any, ...], delta: int = 0
) -> _Prepared:
    """Give a pass, once any operand that needs it has been replaced by a copy."""
    while not (found := _prepare(which, offsets.shape[0] - 1, options, delta, allows_tf32(operands[0]), *operands)):
        operands[:] = made_fit_to_load(*operands)
    return found


def _empty_output(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
    return q.new_empty(q.shape[0], q.shape[1], v.shape[2])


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
    run = _prepared("forward", operands := [q, k, v], offsets, (alpha, scale, longest_first, *mask), delta)
    run(run.plan(offsets, None, targets), operands, out)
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
    operands, options = [q, k, v, dout], (alpha, scale, longest_first, *mask)
    plans: dict[int, torch.Tensor] = {}  # passes that own equally many rows share one

    def run(which: Pass, *gradients: torch.Tensor) -> None:
        prepared = _prepared(which, operands, offsets, options)
        if prepared.rows not in plans:
            plans[prepared.rows] = prepared.plan(offsets, None, targets)
        prepared(plans[prepared.rows], operands, *gradients)

    if wants_q:
        run("q", dq)
    if wants_kv:
        run("kv", dk, dv)
    return dq, dk, dv

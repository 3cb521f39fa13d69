"""Launch HSTU's kernels. Tiles follow from dtype, head size and GPU, so no length recompiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from .._compiling import custom_op_when_compiling
from .._launch import next_power_of_2
from .._packed import hopper
from .._packed.host import (
    allows_tf32,
    can_use_hopper_kernels,
    has_large_shared_memory,
    has_loadable_layout,
    outer_strides,
    with_loadable_layout,
)
from .._packed.plan import Planner
from .._packed.tiles import Tiling
from .._prepared import PreparedLaunch, cache_by_tensor_metadata
from .backward import hstu_backward_kv, hstu_backward_q
from .forward import hstu_forward
from .hopper import hstu_backward_on_hopper, hstu_forward_on_hopper

# The forward pass, the backward pass for dq, and the backward pass for dk and dv.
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
_ON_HOPPER: dict[Pass, hopper.PipelineShape] = {
    "forward": hopper.PipelineShape(streamed=128, buffers=4, jobs=2),
    "q": hopper.PipelineShape(streamed=64, buffers=8, jobs=1),
    "kv": hopper.PipelineShape(streamed=64, buffers=8, jobs=1),
}
# Few queries share each key, so the keys come from DRAM, and more copies under way hide that better.
_DELTA_ON_HOPPER = hopper.PipelineShape(streamed=64, buffers=8, jobs=2)
_PORTABLE_KERNELS = {"forward": hstu_forward, "q": hstu_backward_q, "kv": hstu_backward_kv}


class _PassOptions(NamedTuple):
    """The scalar options of a call. They travel as a plain tuple in this order, which is quicker to make."""

    alpha: float
    scale: float
    longest_first: bool
    causal: int
    window: int
    context: int
    min_full: int

    @property
    def has_plain_mask(self) -> bool:
        """Return whether the mask is causal with no window and no context, which takes fewer comparisons."""
        return bool(self.causal and not self.window and not self.context)


@dataclass
class _PreparedPass:
    """The launches of one pass, for operands with certain metadata: q, k and v, and in a backward pass dout."""

    # The rows of one tile of the plan.
    tile_rows: int
    make_plan: Planner
    launch: PreparedLaunch
    # On Hopper, how many rows of each operand one TMA copy takes.
    tma_rows: tuple[int, ...] = ()

    def run(self, plan: torch.Tensor, operands: Sequence[torch.Tensor], *results: torch.Tensor) -> None:
        """Launch HSTU attention's prepared forward or backward kernel on `operands`, to fill the tensors `results`.

        `plan` is the table that assigns tiles to programs. On Hopper, the operands are passed as TMA descriptors.
        """
        if self.tma_rows:
            self.launch(plan, *map(hopper.make_tma_descriptor, operands, self.tma_rows), *results)
        else:
            self.launch(plan, *operands, *results)


def _choose_tiling(which: Pass, q: torch.Tensor, v: torch.Tensor) -> Tiling:
    """Return the tile sizes, warps and stages for HSTU's plain Triton kernel `which`: "forward", "q" or "kv".

    They depend on the dtype, the larger of q's and v's head sizes, and the GPU's shared memory.
    """
    size = next_power_of_2(max(q.shape[2], v.shape[2], 64))
    if q.dtype == torch.float32:
        return _FP32[size]
    return _LARGE_16_BIT[size][which] if has_large_shared_memory(q.device) else _SMALL_16_BIT[size]


def _common_arguments(which: Pass, heads: int, options: _PassOptions, delta: int) -> dict[str, Any]:
    """Return, by name, the scalar arguments that HSTU's Triton kernel and its Hopper kernel both take.

    `which` is "forward", or the backward pass "q" or "kv". Only "forward" gets `delta`, the number of queries that it
    computes at the end of each sequence, or 0 for all.
    """
    arguments = {
        "heads": heads,
        "alpha": options.alpha,
        "scale": options.scale,
        "causal": options.causal,
        "window": options.window,
        "context": options.context,
        "min_full": options.min_full,
        "PLAIN": options.has_plain_mask,
    }
    if which == "forward":
        arguments["delta"] = delta
    return arguments


def _prepare_portable_pass(
    which: Pass, operands: Sequence[torch.Tensor], batch: int, options: _PassOptions, delta: int
) -> _PreparedPass:
    """Choose tiles for HSTU's Triton kernel that runs on any device, and return an object that can launch it.

    `which` is "forward", or the backward pass "q" or "kv". If `delta` is not 0, only the last `delta` queries of each
    sequence are computed.
    """
    q, k, v = operands[:3]
    heads = q.shape[1]
    tiling = _choose_tiling(which, q, v)
    planner = Planner(batch, k.shape[0], tiling.owned, options.longest_first, fixed_rows=delta)
    launch = PreparedLaunch(
        _PORTABLE_KERNELS[which],
        planner.slots * heads,
        *outer_strides(*operands),
        D=q.shape[2],
        V=v.shape[2],
        OWNED=tiling.owned,
        STREAMED=tiling.streamed,
        TF32=allows_tf32(q),
        **_common_arguments(which, heads, options, delta),
        **tiling.launch_options(),
    )
    return _PreparedPass(tiling.owned, planner, launch)


def _prepare_hopper_pass(
    which: Pass, operands: Sequence[torch.Tensor], batch: int, options: _PassOptions, delta: int
) -> _PreparedPass:
    """Choose buffers for HSTU's Gluon kernel for Hopper GPUs, and return an object that can launch it.

    `which` is "forward", or the backward pass "q" or "kv". If `delta` is not 0, only the last `delta` queries of each
    sequence are computed.
    """
    q, k = operands[:2]
    heads = q.shape[1]
    pipeline = _DELTA_ON_HOPPER if delta else _ON_HOPPER[which]
    planner = Planner(batch, k.shape[0], hopper.JOB_ROWS.value, options.longest_first, fixed_rows=delta)
    arguments = _common_arguments(which, heads, options, delta)
    if which == "q":
        arguments["dv_ptr"] = None  # which makes the backward kernel compute dq
    launch = PreparedLaunch(
        hstu_forward_on_hopper if which == "forward" else hstu_backward_on_hopper,
        hopper.persistent_program_count(q.device, planner.slots * heads),
        slots=planner.slots,
        BUFFERS=pipeline.buffers,
        JOBS=pipeline.jobs,
        **arguments,
    )
    if which == "kv":
        query_rows, key_rows = pipeline.streamed, hopper.OWN_ROWS.value
    else:
        query_rows, key_rows = hopper.OWN_ROWS.value, pipeline.streamed
    return _PreparedPass(hopper.JOB_ROWS.value, planner, launch, (query_rows, key_rows, key_rows, query_rows))


@cache_by_tensor_metadata
def _prepare_pass_if_loadable(
    which: Pass, batch: int, options: tuple[Any, ...], delta: int, _allows_tf32: bool, *operands: torch.Tensor
) -> _PreparedPass | None:
    """Return an object that can launch an HSTU kernel, or None if an operand must first be copied into a better layout.

    `which` is "forward", or the backward pass "q" or "kv". If `delta` is not 0, only the last `delta` queries of each
    sequence are computed. `_allows_tf32` serves only the cache's key.
    """
    if not all(map(has_loadable_layout, operands)):
        return None
    prepare = _prepare_hopper_pass if can_use_hopper_kernels(*operands) else _prepare_portable_pass
    return prepare(which, operands, batch, _PassOptions(*options), delta)


def _prepare_pass(
    which: Pass, operands: list[torch.Tensor], offsets: torch.Tensor, options: tuple[Any, ...], delta: int = 0
) -> _PreparedPass:
    """Return an object that can launch an HSTU kernel on the list `operands`.

    `which` is "forward", or the backward pass "q" or "kv". If `delta` is not 0, only the last `delta` queries of each
    sequence are computed. An operand whose layout loads poorly is first replaced, in the list, by a contiguous copy.
    """
    batch = offsets.shape[0] - 1
    while not (
        prepared := _prepare_pass_if_loadable(which, batch, options, delta, allows_tf32(operands[0]), *operands)
    ):
        operands[:] = with_loadable_layout(*operands)
    return prepared


def _empty_output(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
    """Allocate the attention's output: a row for each of q's tokens and heads, as wide as v."""
    return q.new_empty(q.shape[0], q.shape[1], v.shape[2])


@custom_op_when_compiling("hstu_forward", fake=_empty_output)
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
    """Compute HSTU attention from validated arguments, without autograd.

    `mask` is (causal, window, context, min_full). q holds the last `delta` rows of each sequence, or whole sequences if
    `delta` is 0.
    """
    out = _empty_output(q, k, v)
    if out.numel() == 0:
        return out
    operands = [q, k, v]
    prepared = _prepare_pass("forward", operands, offsets, (alpha, scale, longest_first, *mask), delta)
    prepared.run(prepared.make_plan(offsets, None, targets), operands, out)
    return out


def _empty_gradients(
    wants_q: bool, wants_kv: bool, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Allocate dq, dk and dv. Those that are not wanted have no elements."""
    return (
        q.new_empty(q.shape if wants_q else 0),
        k.new_empty(k.shape if wants_kv else 0),
        v.new_empty(v.shape if wants_kv else 0),
    )


@custom_op_when_compiling("hstu_backward", fake=_empty_gradients)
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
    """Compute HSTU attention's gradients dq, dk and dv. Those that are not wanted have no elements."""
    dq, dk, dv = _empty_gradients(wants_q, wants_kv, q, k, v)
    if q.numel() == 0:
        return dq, dk, dv
    operands = [q, k, v, dout]
    options = (alpha, scale, longest_first, *mask)
    plans: dict[int, torch.Tensor] = {}  # by their tiles' rows, so that passes with equal tiles share one

    def run_pass(which: Pass, *gradients: torch.Tensor) -> None:
        """Run one backward pass to fill these gradients, reusing the other pass's plan if it fits."""
        prepared = _prepare_pass(which, operands, offsets, options)
        if prepared.tile_rows not in plans:
            plans[prepared.tile_rows] = prepared.make_plan(offsets, None, targets)
        prepared.run(plans[prepared.tile_rows], operands, *gradients)

    if wants_q:
        run_pass("q", dq)
    if wants_kv:
        run_pass("kv", dk, dv)
    return dq, dk, dv

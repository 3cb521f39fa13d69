import random

import torch
import triton
import triton.language as tl

from . import entry
from .common import double, double_into, fresh, normal


@triton.jit
def _add_rows(x_ptr, y_ptr, COLS: tl.constexpr, ATOMIC: tl.constexpr):
    col = tl.arange(0, COLS)
    row = tl.load(x_ptr + tl.program_id(0) * COLS + col)
    if ATOMIC:
        tl.atomic_add(y_ptr + col, row)
    else:
        tl.store(y_ptr + col, tl.load(y_ptr + col) + row)


def many_rows(dtype, device):
    return (torch.randn(512 if device.type == "cuda" else 6, 64, dtype=dtype, device=device),)


@entry(lambda x: x.sum(0), many_rows, "repeatability", "race")
def accumulates_without_atomics(x, fault):
    y = x.new_zeros(64)
    _add_rows[(len(x),)](x.contiguous(), y, COLS=64, ATOMIC=not fault)
    return y


@triton.jit
def _clear_and_add(x_ptr, y_ptr, COLS: tl.constexpr, CLEAR: tl.constexpr):
    col = tl.arange(0, COLS)
    if CLEAR and tl.program_id(0) == 0:
        tl.store(y_ptr + col, tl.zeros((COLS,), tl.float32))
    tl.atomic_add(y_ptr + col, tl.load(x_ptr + tl.program_id(0) * COLS + col))


@entry(lambda x: x.sum(0), many_rows, "repeatability", "race", devices=("cpu",))
def first_program_clears_the_sum(x, fault):
    """On a GPU the first program nearly always wins this race."""
    y = x.new_zeros(64)
    _clear_and_add[(len(x),)](x.contiguous(), y, COLS=64, CLEAR=fault)
    return y


@entry(double, normal(x=100), "repeatability", "another answer")
def sometimes_loses_an_element(x, fault):
    y = 2 * x
    if fault and random.random() < 0.3:
        y[random.randrange(100)] = 0
    return y


@entry(double, normal(x=100), "streams", "wrong stream", devices=("cuda",))
def launches_on_the_default_stream(x, fault):
    x, y = x.contiguous(), fresh(x)
    with torch.cuda.stream(torch.cuda.default_stream() if fault else torch.cuda.current_stream()):
        return double_into(y, x)


@entry(double, normal(x=100), "streams", "wrong stream", devices=("cuda",))
def result_not_waited_for(x, fault):
    x, y, caller, default = x.contiguous(), fresh(x), torch.cuda.current_stream(), torch.cuda.default_stream()
    default.wait_stream(caller)
    with torch.cuda.stream(default):
        double_into(y, x)
    if not fault:
        caller.wait_stream(default)
    return y


def tuned(configs, **options):
    def slower_when_smaller(call, quantiles):
        """Keeps the first config the winner, and the tuning short."""
        call()
        return [1.0] * len(quantiles)

    return triton.autotune(
        [triton.Config({"BLOCK": size}) for size in configs], ["n"], do_bench=slower_when_smaller, **options
    )


@tuned([32, 64, 128])
@triton.jit
def _double_tuned(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


@entry(double, normal(x=192), "autotune", "_double_tuned(BLOCK=128")
def one_config_drops_the_tail(x, fault):
    y = fresh(x)
    _double_tuned[lambda meta: (192 // meta["BLOCK"] + (not fault),)](x.contiguous(), y, 192)
    return y


@triton.jit
def _increment(x_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x_ptr + at, tl.load(x_ptr + at, mask=at < n) + 1, mask=at < n)


INCREMENTS = {True: tuned([128, 256])(_increment), False: tuned([128, 256], restore_value=["x_ptr"])(_increment)}


@entry(lambda x: x.add_(1), normal(x=100), "repeatability", "the first call differs", more='mutates = ["x"]')
def tuning_repeats_an_update(x, fault):
    assert x.is_contiguous()
    INCREMENTS[fault][(1,)](x, 100)
    return x


@triton.jit
def _normalise_by_last_total(x_ptr, totals_ptr, y_ptr, N: tl.constexpr, WAIT: tl.constexpr):
    at = tl.arange(0, N)
    x = tl.load(x_ptr + at)
    totals = tl.cumsum(tl.exp(x - tl.max(x)))
    tl.store(totals_ptr + at, totals)
    if WAIT:
        tl.debug_barrier()
    tl.store(y_ptr + at, totals / tl.load(totals_ptr + N - 1))


@entry(lambda x: x.softmax(0).cumsum(0), normal(x=128), "repeatability", "element of totals_ptr", devices=("cpu",))
def loads_what_another_warp_stored(x, fault):
    """Only the interpreter's run looks for this race and the next two, which a GPU seldom loses."""
    y = fresh(x)
    _normalise_by_last_total[(1,)](x.contiguous(), fresh(x), y, N=128, WAIT=not fault)
    return y


@triton.jit
def _subtract_first_in_place(x_ptr, N: tl.constexpr, WAIT: tl.constexpr):
    at = tl.arange(0, N)
    first = tl.load(x_ptr)
    if WAIT:
        tl.debug_barrier()
    tl.store(x_ptr + at, tl.load(x_ptr + at) - first)


@entry(lambda x: x - x[0], normal(x=128), "repeatability", "element of x_ptr", devices=("cpu",))
def stores_over_what_another_warp_has_yet_to_load(x, fault):
    y = fresh(x).copy_(x)
    _subtract_first_in_place[(1,)](y, N=128, WAIT=not fault)
    return y


@triton.jit
def _double_all_but_last(x_ptr, y_ptr, N: tl.constexpr, ONCE: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at), mask=at < N - ONCE)
    tl.store(y_ptr + N - 1, tl.load(x_ptr + N - 1))


@entry(lambda x: torch.cat([2 * x[:-1], x[-1:]]), normal(x=128), "repeatability", "lands last", devices=("cpu",))
def two_warps_store_to_one_place(x, fault):
    y = fresh(x)
    _double_all_but_last[(1,)](x.contiguous(), y, N=128, ONCE=int(not fault))
    return y


@triton.jit
def _softmax_in_two_passes(x_ptr, y_ptr, sum_ptr, N: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(sum_ptr, 0.0)
    total = 0.0
    for start in range(0, N, BLOCK):
        at = start + tl.arange(0, BLOCK)
        powers = tl.exp(tl.load(x_ptr + at))
        tl.store(y_ptr + at, powers)
        total += tl.sum(powers)
        tl.store(sum_ptr, tl.load(sum_ptr) + tl.sum(powers))
    for start in range(0, N, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(y_ptr + at, tl.load(y_ptr + at) / total)


@entry(lambda x: (x.softmax(0), x.exp().sum()), normal(x=256))
def each_thread_loads_what_it_stored(x):
    y, total = fresh(x), x.new_empty(())
    _softmax_in_two_passes[(1,)](x.contiguous(), y, total, N=256, BLOCK=128)
    return y, total

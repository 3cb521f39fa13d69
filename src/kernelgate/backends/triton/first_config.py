"""Cuts autotuning short at the first config that runs, by replacing the `do_bench` that ranks the configs.

That config is still tried once before the real launch, since what tuning does to a kernel's arguments is real.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

Timing = float | list[float]


class _Tuning(dict[str, Any]):
    """An autotuner's `nargs`, with the state of the tuning that is under way.

    An autotuner makes a new `nargs` for each launch, so the state ends with the launch and keeps no tensor alive.
    """

    has_chosen = False


def bench_once(fn: Callable[[], object], *_: Any, quantiles: Sequence[float] | None = None, **__: Any) -> Timing:
    """Call `fn` once and return a dummy time, as a replacement for `triton.testing.do_bench`."""
    fn()
    return _timing(1.0, quantiles)


def bench_until_one_runs(
    tuner: Any, fn: Callable[[], object], *_: Any, quantiles: Sequence[float] | None = None, **__: Any
) -> Timing:
    """Replace an autotuner's `do_bench`, so that the first config that runs without an error wins.

    Until one has run, call `fn` once and return a dummy time. After that, return infinity without calling `fn`.
    """
    if not has_begun_tuning(tuner):
        if not isinstance(getattr(tuner, "nargs", None), dict):  # nothing tells this tuner's launches apart
            return bench_once(fn, quantiles=quantiles)
        tuner.nargs = _Tuning(tuner.nargs)
    tuning = tuner.nargs
    if tuning.has_chosen:
        return _timing(math.inf, quantiles)
    timing = bench_once(fn, quantiles=quantiles)
    tuning.has_chosen = True
    return timing


def has_begun_tuning(tuner: Any) -> bool:
    """Return whether an autotuner whose timing `bench_until_one_runs` replaces has tried a config in this launch."""
    return isinstance(getattr(tuner, "nargs", None), _Tuning)


def _timing(milliseconds: float, quantiles: Sequence[float] | None) -> Timing:
    """Return a time in the shape that `do_bench` does: a list for several quantiles, and otherwise one number."""
    if quantiles and len(quantiles) > 1:
        return [milliseconds] * len(quantiles)
    return milliseconds

"""Runs the benchmarks of `triton.testing` for their calls alone: each once, with no timing and no plot."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from .guard import Feature, allows


@dataclass
class Tally:
    # The calls of `do_bench` that have ended.
    benchmarks: int = 0
    has_swept: bool = False


_open: list[tuple[Tally, int]] = []


def is_a_sweep(value: object) -> bool:
    """Whether `perf_report` has decorated a function."""
    if not allows(Feature.BENCHMARKS):
        return False
    from triton.testing import Mark

    return isinstance(value, Mark)


@contextmanager
def calling_once(skipped: int = 0) -> Iterator[Tally]:
    """Make `do_bench` call its function once. The first `skipped` calls of `do_bench` do not even that."""
    tally = Tally()
    if not allows(Feature.BENCHMARKS):
        yield tally
        return
    from triton import testing

    with ExitStack() as entered:
        entered.enter_context(patch.object(testing.Mark, "run", _sweep))
        for name in ("do_bench", "do_bench_cudagraph"):
            entered.enter_context(patch.object(testing, name, _once(getattr(testing, name))))
        _open.append((tally, skipped))
        entered.callback(_open.pop)
        yield tally


def _once(original: Callable[..., Any]) -> Callable[..., Any]:
    def bench(fn: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if not _open:  # a module that was imported meanwhile still has this function
            return original(fn, *args, **kwargs)
        tally, skipped = _open[-1]
        if tally.benchmarks >= skipped:
            fn()
        tally.benchmarks += 1
        quantiles = kwargs.get("quantiles") or ()
        return [1.0] * len(quantiles) if len(quantiles) > 1 else 1.0

    return bench


def _sweep(mark: Any, *_: Any, **options: Any) -> None:
    _open[-1][0].has_swept = True
    own_options = ("show_plots", "print_data", "save_path", "return_df", "diff_col", "save_precision")
    extra = {name: value for name, value in options.items() if name not in own_options}
    for bench in mark.benchmarks if isinstance(mark.benchmarks, list | tuple) else [mark.benchmarks]:
        for x in bench.x_vals:
            sizes = dict(
                zip(bench.x_names, x if isinstance(x, list | tuple) else [x] * len(bench.x_names), strict=True)
            )
            for line in bench.line_vals:
                mark.fn(**sizes, **{bench.line_arg: line}, **bench.args, **extra)

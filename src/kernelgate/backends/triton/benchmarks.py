"""Runs benchmarks that use `triton.testing` only for the calls that they make: each once, with no timing or plot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ...patching import patched
from .first_config import bench_once
from .guard import Feature, allows, internal

# The keywords of `Mark.run` that are not passed on to the benchmark's function.
_REPORT_OPTIONS = ("show_plots", "print_data", "save_path", "return_df", "diff_col", "save_precision")


@dataclass
class BenchmarkProgress:
    """How far a benchmark script has come."""

    # The number of the script's first `do_bench` calls that do not call their function.
    skipped: int = 0
    # The calls of `do_bench` that have ended.
    benchmarks: int = 0
    # Whether the script has run a `perf_report` benchmark.
    has_run_perf_report: bool = False


# One for each open `calling_once` block, the innermost last.
_open_tallies: list[BenchmarkProgress] = []


def is_perf_report(value: object) -> bool:
    """Return whether a value is a function that `triton.testing.perf_report` has decorated."""
    return allows(Feature.BENCHMARKS) and isinstance(value, internal("testing:Mark"))


@contextmanager
def calling_once(skipped: int = 0) -> Iterator[BenchmarkProgress]:
    """Inside the block, make Triton's `do_bench` call its function once instead of timing it.

    Yield an object that counts the calls of `do_bench`. The first `skipped` of them do not call their function at all.
    """
    tally = BenchmarkProgress(skipped)
    if not allows(Feature.BENCHMARKS):
        yield tally
        return
    testing = internal("testing")
    replacements = {name: _make_counting_bench(getattr(testing, name)) for name in ("do_bench", "do_bench_cudagraph")}
    with patched(testing.Mark, run=_run_perf_report), patched(testing, **replacements):
        _open_tallies.append(tally)
        try:
            yield tally
        finally:
            _open_tallies.pop()


def _make_counting_bench(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap Triton's `do_bench` so that it counts its calls and runs the function at most once, without timing it.

    Outside a `calling_once` block, the wrapper just calls `original`.
    """

    def bench(fn: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        """Call `fn` once, unless this benchmark is to be skipped, and return a dummy time."""
        if not _open_tallies:  # a module that was imported inside the block still has this function
            return original(fn, *args, **kwargs)
        tally = _open_tallies[-1]
        is_skipped = tally.benchmarks < tally.skipped
        timing = bench_once((lambda: None) if is_skipped else fn, quantiles=kwargs.get("quantiles"))
        tally.benchmarks += 1
        return timing

    return bench


def _run_perf_report(mark: Any, *_: Any, **options: Any) -> None:
    """Call a `perf_report` function for each of its sizes and plot lines, and draw no plot. Replaces `Mark.run`."""
    _open_tallies[-1].has_run_perf_report = True
    extra = {name: value for name, value in options.items() if name not in _REPORT_OPTIONS}
    benchmarks = mark.benchmarks if isinstance(mark.benchmarks, list | tuple) else [mark.benchmarks]
    for benchmark in benchmarks:
        for point in benchmark.x_vals:
            values = point if isinstance(point, list | tuple) else [point] * len(benchmark.x_names)
            sizes = dict(zip(benchmark.x_names, values, strict=True))
            for line in benchmark.line_vals:
                mark.fn(**sizes, **{benchmark.line_arg: line}, **benchmark.args, **extra)

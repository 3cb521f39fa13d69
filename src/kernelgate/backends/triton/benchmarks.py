"""Runs the benchmarks of `triton.testing` for their calls alone: each once, with no timing and no plot."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from .guard import Feature, allows


def among(namespace: Mapping[str, Any]) -> list[str]:
    """Name the functions that `perf_report` has decorated."""
    if not allows(Feature.BENCHMARKS):
        return []
    from triton.testing import Mark

    return [name for name, value in namespace.items() if isinstance(value, Mark)]


@contextmanager
def calling_once() -> Iterator[None]:
    if not allows(Feature.BENCHMARKS):
        yield
        return
    from triton import testing

    is_active = True

    def once(original: Callable[..., Any]) -> Callable[..., Any]:
        def bench(fn: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
            if not is_active:  # a module that was imported meanwhile still has this function
                return original(fn, *args, **kwargs)
            fn()
            return [1.0] * len(kwargs["quantiles"]) if len(kwargs.get("quantiles") or ()) > 1 else 1.0

        return bench

    with ExitStack() as entered:
        entered.enter_context(patch.object(testing.Mark, "run", _sweep))
        for name in ("do_bench", "do_bench_cudagraph"):
            entered.enter_context(patch.object(testing, name, once(getattr(testing, name))))
        try:
            yield
        finally:
            is_active = False


def _sweep(mark: Any, *_: Any, **options: Any) -> None:
    own_options = ("show_plots", "print_data", "save_path", "return_df", "diff_col", "save_precision")
    extra = {name: value for name, value in options.items() if name not in own_options}
    for bench in mark.benchmarks if isinstance(mark.benchmarks, list | tuple) else [mark.benchmarks]:
        for x in bench.x_vals:
            sizes = dict(
                zip(bench.x_names, x if isinstance(x, list | tuple) else [x] * len(bench.x_names), strict=True)
            )
            for line in bench.line_vals:
                mark.fn(**sizes, **{bench.line_arg: line}, **bench.args, **extra)

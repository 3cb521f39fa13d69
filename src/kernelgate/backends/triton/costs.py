"""Counts the work of interpreted kernels, and records their launches. It needs `Feature.COSTS`."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np

from ...records.metrics import MetricName
from .recorded import record


@dataclass
class Observed:
    counts: Counter[MetricName] = field(default_factory=Counter)
    # Each distinct launch by its kernel's name. None: it has an argument that cannot be sent.
    launches: dict[bytes | None, str] = field(default_factory=dict)


@contextmanager
def observing() -> Iterator[Observed]:
    from triton.runtime import interpreter

    observed, builder = Observed(), interpreter.InterpreterBuilder

    def lanes(pointers: Any, mask: Any) -> int:
        return int(np.count_nonzero(np.broadcast_to(mask.data, pointers.data.shape)))

    def moved(pointers: Any, mask: Any) -> int:
        return lanes(pointers, mask) * max(int(pointers.get_element_ty().primitive_bitwidth) // 8, 1)

    def floats(*operands: Any) -> int:  # index arithmetic is left out: the compiler hoists or folds most of it
        return max((each.data.size for each in operands if each.dtype.scalar.is_floating()), default=0)

    def reduced(tensors: Any) -> int:
        return floats(*(each.handle for each in tensors))

    def launched(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if not warmup:
            observed.launches[record(function, args, kwargs)] = function.fn.__name__

    hooks: list[tuple[Any, str, MetricName, Callable[..., int | None]]] = [
        (builder, "create_masked_load", "bytes_loaded", lambda _, at, mask, *a, **k: moved(at, mask)),
        (builder, "create_masked_store", "bytes_stored", lambda _, at, value, mask, *a, **k: moved(at, mask)),
        (builder, "create_dot", "dot_flops", lambda _, a, b, *rest: 2 * a.data.size * b.data.shape[-1]),
        (builder, "create_atomic_rmw", "atomics", lambda _, op, at, value, mask, *rest: lanes(at, mask)),
        (builder, "create_atomic_cas", "atomics", lambda _, at, *rest: at.data.size),
        (builder, "unary_op", "element_ops", lambda _, x, *rest: floats(x)),
        (builder, "create_rsqrt", "element_ops", lambda _, x: floats(x)),
        (builder, "create_erf", "element_ops", lambda _, x: floats(x)),
        (builder, "binary_op", "element_ops", lambda _, x, y, *rest: floats(x, y)),
        (builder, "ternary_op", "element_ops", lambda _, x, y, z, *rest: floats(x, y, z)),
        (builder, "create_fma", "element_ops", lambda _, x, y, z: 2 * floats(x, y, z)),
        (interpreter.ReduceOps, "apply_impl", "element_ops", lambda _, tensors: reduced(tensors)),
        (interpreter.ScanOps, "apply_impl", "element_ops", lambda _, tensors: reduced(tensors)),
        (interpreter.InterpretedFunction, "run", "launches", launched),
    ]

    def counting(original: Callable[..., Any], metric: MetricName, count: Callable[..., int | None]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            observed.counts[metric] += count(*args, **kwargs) or 0
            return original(*args, **kwargs)

        return call

    with ExitStack() as patches:
        for owner, name, metric, count in hooks:
            patches.enter_context(patch.object(owner, name, counting(getattr(owner, name), metric, count)))
        yield observed

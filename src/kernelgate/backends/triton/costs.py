"""Counts the work of interpreted kernels, and records their launches. The caller asks for `Feature.COSTS` first."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ...patching import patched
from ...records.metrics import MetricName
from .guard import internal
from .interpreter import accesses
from .interpreter.accesses import Access, AccessKind
from .launch_records import record


@dataclass
class CountedWork:
    """The work that interpreted kernels did, and their launches."""

    counts: Counter[MetricName] = field(default_factory=Counter)
    # The kernel's name for each distinct launch's record. The key None stands for a launch that cannot be pickled.
    launches: dict[bytes | None, str] = field(default_factory=dict)


@contextmanager
def counting_work() -> Iterator[CountedWork]:
    """Yield an object that counts the bytes moved, atomics and arithmetic of Triton kernels interpreted in the block.

    It also collects each distinct launch in pickled form, so that the launch can be compiled later.
    """
    interpreter = internal("runtime.interpreter")
    builder, kernel_class = interpreter.InterpreterBuilder, interpreter.InterpretedFunction
    original_run = kernel_class.run
    observed = CountedWork()

    def record_and_run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        """Record a launch, unless it is a warm-up, and then interpret it."""
        if not warmup:
            observed.launches[record(kernel, args, kwargs)] = kernel.fn.__name__
        return original_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    # A method, the metric that it adds to, and the amount for the method's arguments.
    counters: list[tuple[Any, str, MetricName, Callable[..., int]]] = [
        (builder, "create_dot", "dot_flops", lambda a, b, *_: 2 * a.data.size * b.data.shape[-1]),
        (builder, "unary_op", "element_ops", lambda x, *_: _count_floats(x)),
        (builder, "create_rsqrt", "element_ops", _count_floats),
        (builder, "create_erf", "element_ops", _count_floats),
        (builder, "binary_op", "element_ops", lambda x, y, *_: _count_floats(x, y)),
        (builder, "ternary_op", "element_ops", lambda x, y, z, *_: _count_floats(x, y, z)),
        (builder, "create_fma", "element_ops", lambda x, y, z: 2 * _count_floats(x, y, z)),
        (interpreter.ReduceOps, "apply_impl", "element_ops", _count_reduced_floats),
        (interpreter.ScanOps, "apply_impl", "element_ops", _count_reduced_floats),
    ]
    with ExitStack() as patches:
        for owner, name, metric, amount in counters:
            counting = _with_counter(getattr(owner, name), observed.counts, metric, amount)
            patches.enter_context(patched(owner, **{name: counting}))
        patches.enter_context(accesses.subscribed(partial(_count_access, observed.counts)))
        patches.enter_context(patched(kernel_class, run=record_and_run))
        yield observed


def _with_counter(
    method: Callable[..., Any], counts: Counter[MetricName], metric: MetricName, amount: Callable[..., int]
) -> Callable[..., Any]:
    """Wrap a method so that each call adds `amount(*args, **kwargs)` to `counts[metric]`."""

    def count_and_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Add this call's amount to the metric's count, and call the original method."""
        counts[metric] += amount(*args, **kwargs)
        return method(self, *args, **kwargs)

    return count_and_call


def _count_access(counts: Counter[MetricName], access: Access) -> None:
    """Add the unmasked elements of a memory access to the count of bytes loaded, bytes stored or atomics."""
    elements = int(np.count_nonzero(access.active_elements()))
    if access.kind is AccessKind.ATOMIC:
        counts["atomics"] += elements
        return
    element_bytes = max(int(access.pointers.get_element_ty().primitive_bitwidth) // 8, 1)
    counts["bytes_loaded" if access.kind is AccessKind.LOAD else "bytes_stored"] += elements * element_bytes


def _count_floats(*operands: Any) -> int:
    """Return the number of elements of the largest floating-point operand, or 0 if there is none.

    Index arithmetic is left out, since the compiler hoists or folds most of it.
    """
    return max((operand.data.size for operand in operands if operand.dtype.scalar.is_floating()), default=0)


def _count_reduced_floats(tensors: Any) -> int:
    """Return the number of elements of the largest floating-point input of a reduction or a scan."""
    return _count_floats(*(tensor.handle for tensor in tensors))

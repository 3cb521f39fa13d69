"""Keeps kernels from being launched on the tensors without data that torch passes when it traces an operator.

Such a launch would read address zero. `torch.library.wrap_triton` puts a launch into the trace instead, except that of
an interpreted kernel behind an autotuner, which it returns as it is.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...harness.torch_internals import is_traced_tensor
from ...patching import patched
from . import interpreter
from .guard import Feature, allows, internal


@contextmanager
def intercepting_traced_launches(on_launch: Callable[[bool], None]) -> Iterator[None]:
    """Inside the block, call `on_launch` in place of each `kernel[grid](...)` that is given a traced tensor.

    It is told whether the caller may have used `wrap_triton`, as it should.
    """
    if not (allows(Feature.AUTOTUNING) and allows(Feature.LAUNCHES)):
        yield
        return
    kernel_interface = internal("runtime.jit:KernelInterface")
    jit_function = internal("runtime.jit:JITFunction")
    original_getitem = kernel_interface.__getitem__

    def bind_grid(kernel: Any, grid: Any) -> Callable[..., Any]:
        """Replace `kernel[grid]`: return a function that launches the kernel only on real tensors."""

        def launch(*args: Any, **kwargs: Any) -> Any:
            """Launch the kernel, or call `on_launch` if an argument is a traced tensor."""
            if any(map(is_traced_tensor, (*args, *kwargs.values()))):
                return on_launch(interpreter.is_installed() and not isinstance(kernel, jit_function))
            return original_getitem(kernel, grid)(*args, **kwargs)

        return launch

    with patched(kernel_interface, __getitem__=bind_grid):
        yield

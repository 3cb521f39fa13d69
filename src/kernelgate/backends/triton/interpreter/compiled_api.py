"""Gives interpreted kernels the interface of compiled ones, for libraries that have launchers of their own."""

import gc
import hashlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ..guard import internal
from .activity import skip_as_unsupported

_DEFAULT_OPTIONS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1}


class CompiledKernelShim:
    """Imitates the `CompiledKernel` that a launch or a warm-up returns on a GPU. It can be launched again."""

    # Libraries read these only to work out how many programs fit on a GPU.
    n_regs = 32
    n_spills = 0

    def __init__(self, kernel: Any, arguments: dict[str, Any], options: dict[str, Any]) -> None:
        self._kernel = kernel
        self.name = kernel.fn.__name__
        parameters = getattr(kernel, "params", ())
        self._constants = {param.name: arguments[param.name] for param in parameters if param.is_constexpr}
        # A launch through this object is one of the kernel as it was compiled, with these options.
        self._options = {name: value for name, value in options.items() if name not in arguments}
        launch_options = {name: options.get(name, default) for name, default in _DEFAULT_OPTIONS.items()}
        self.metadata = SimpleNamespace(name=self.name, shared=1024, **launch_options)

    def _init_handles(self) -> None:
        """Do nothing, where a compiled kernel would load its binary onto the GPU."""

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """Return a function that interprets the kernel over `grid`, as `compiled[grid]` launches it on a GPU."""

        def launch(*args: Any, stream: object = None) -> None:
            """Interpret the kernel, given either all its arguments or only those that are not constexpr."""
            names = self._kernel.arg_names
            if len(args) != len(names):
                names = [name for name in names if name not in self._constants]
            named = self._constants | dict(zip(names, args, strict=True))
            self._kernel.run(grid=grid, warmup=False, **self._options, **named)

        return launch

    def __getattr__(self, name: str) -> Any:
        """Skip the case as needing a GPU, since a library wants an attribute that only a real compiled kernel has."""
        if name.startswith("_"):
            raise AttributeError(name)
        skip_as_unsupported(f"Triton's interpreter makes no compiled kernel, whose `{name}` is asked for")


def install(interpreter: Any) -> None:
    """Patch Triton's interpreter so that libraries with their own launch code can use its kernels like compiled ones.

    Interpreted kernels become instances of `JITFunction`, and arguments that are on the CPU are no longer copied.
    """
    _inherit_from_jit_function(interpreter)
    _use_host_arguments_in_place(interpreter.GridExecutor)


def _inherit_from_jit_function(interpreter: Any) -> None:
    """Replace Triton's `InterpretedFunction` by a subclass that is also a `JITFunction`, with all its attributes."""
    interpreted_class = interpreter.InterpretedFunction
    jit_class = internal("runtime.jit:JITFunction")

    class InterpretedFunction(interpreted_class, jit_class):  # type: ignore[misc, valid-type]
        __name__ = ""

        def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
            jit_class.__init__(self, fn, **options)
            interpreted_class.__init__(self, fn, **options)

        @property
        def cache_key(self) -> str:
            """Return a hash of the kernel's source that differs from the cache key which it has when compiled.

            So a library that saves autotuning results by this key never reuses the interpreter's results on a GPU.
            """
            return hashlib.sha256(f"interpreted {self.src}".encode()).hexdigest()

    interpreter.InterpretedFunction = InterpretedFunction


def convert_earlier_kernels(interpreter: Any) -> None:
    """Give the kernels that were defined before `install` the class that later ones have. Triton's own are left."""
    new_class = interpreter.InterpretedFunction
    old_class = new_class.__bases__[0]
    for kernel in gc.get_objects():
        if type(kernel) is old_class and not kernel.fn.__module__.startswith("triton."):
            kernel.__class__ = new_class
            hooks = kernel.pre_run_hooks
            new_class.__init__(kernel, kernel.fn, **kernel.kwargs)
            kernel.pre_run_hooks = hooks


def _use_host_arguments_in_place(executor_class: Any) -> None:
    """Stop the interpreter from copying a launch's arguments if all its tensors are on the host already.

    Any object with a `data_ptr` may be an argument, and only real tensors can be copied.
    """
    original_copy_in, original_copy_back = executor_class._init_args_hst, executor_class._restore_args_dev

    def copy_to_host(self: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return host copies of a launch's arguments, or the arguments themselves if all are on the host."""
        if all(value.is_cpu for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)):
            return args, kwargs
        return original_copy_in(self, args, kwargs)

    def copy_from_host(self: Any, args: Any, copies: Any, *others: Any) -> None:
        """Copy the results of a launch back into its arguments, if it ran on copies."""
        if copies is not args:
            original_copy_back(self, args, copies, *others)

    executor_class._init_args_hst = copy_to_host
    executor_class._restore_args_dev = copy_from_host

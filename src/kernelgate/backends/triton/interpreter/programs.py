"""Hands each program of an interpreted launch to a function that runs it, and describes the launch to that function."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, partialmethod
from typing import Any

import torch

from ....patching import patched
from .. import tuners
from ..compile_probe import map_threads_in_subprocess
from ..guard import internal
from ..threads import ThreadMap

# Triton specialises a kernel on whether each pointer and each integer is a multiple of this.
_DIVISIBILITY = 16
_DEFAULT_WARPS = 4
# The launch options that bear on layouts and barriers. The compiler for an H100 may not know the others.
_LAYOUT_OPTIONS = ("num_warps", "num_stages", "num_ctas")

# A kernel's thread map, by the kernel and what Triton specialises it on. Compiling takes seconds.
_thread_maps: dict[tuple[Any, ...], ThreadMap | None] = {}

# Identifies an access within a call: the number of its launch, its program's id, and its index in that program.
AccessId = tuple[int, tuple[int, ...], int]
# Runs one program, with its arguments and its id already set.
Program = Callable[[], object]
ProgramRunner = Callable[[Program], None]


@dataclass
class Launch:
    """An interpreted launch."""

    # How many launches came before it in the call.
    number: int
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The launch options with which to compile it.
    options: dict[str, Any]

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The arguments that the kernel was given, by name."""
        names = inspect.signature(self.kernel.fn).parameters
        by_name = dict(zip(names, self.args, strict=False)) | self.kwargs
        return {name: by_name[name] for name in names if name in by_name}

    @property
    def num_warps(self) -> int:
        """The number of warps that run each program."""
        return int(self.options.get("num_warps", _DEFAULT_WARPS))

    @cached_property
    def thread_map(self) -> ThreadMap | None:
        """The map of the compiled kernel's threads, or None if it cannot be compiled."""
        parameters = inspect.signature(self.kernel.fn).parameters
        specialised_on = [
            repr(value) if "constexpr" in str(parameters[name].annotation) else _specialise(value)
            for name, value in self.arguments.items()
        ]
        key = (self.kernel.fn, *self.arguments, *specialised_on, *self.options.items())
        if key not in _thread_maps:
            _thread_maps[key] = map_threads_in_subprocess(self.kernel, (), self.arguments | self.options)
        return _thread_maps[key]

    def identify(self, index: int) -> AccessId:
        """Return the id of the access with this index in the running program."""
        return self.number, tuple(internal("runtime.interpreter:interpreter_builder").grid_idx), index

    def name_tensor_at(self, address: int) -> str:
        """Return the names of the parameters whose tensors hold an address."""
        names = [name for name, value in self.arguments.items() if _holds_address(value, address)]
        return " or ".join(names) or "memory that no argument holds"


@contextmanager
def around_programs(make_runner: Callable[[Launch], ProgramRunner]) -> Iterator[None]:
    """Inside the block, hand each interpreted program to a function that runs it. `make_runner` makes one a launch."""
    interpreter = internal("runtime.interpreter")
    original_run, original_execute = interpreter.InterpretedFunction.run, interpreter.GridExecutor.__call__
    launch_numbers = itertools.count()
    # The autotune configs that the launch which is under way could have had.
    configs: list[Any] = []

    def run_tuner(tuner: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Launch through an autotuner, with its configs noted."""
        if not tuners.is_tuner(tuner):
            return run(*args, **kwargs)
        configs[:] = tuners.prune_configs(tuner, args, kwargs)
        try:
            return run(*args, **kwargs)
        finally:
            configs.clear()

    def run_kernel(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        """Launch a kernel, with each of its programs handed to a new runner."""
        launch = Launch(next(launch_numbers), kernel, args, kwargs, _choose_options(kwargs, configs))
        with patched(interpreter.GridExecutor, __call__=partialmethod(execute, make_runner(launch))):
            return original_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    def execute(executor: Any, run_program: ProgramRunner, /, *args: Any, **kwargs: Any) -> Any:
        """Replace the method that runs a launch's programs, so that it runs them through `run_program`."""
        function, grid = executor.fn, executor.grid

        # The executor asks for the grid after it has inspected the kernel's function, and before it calls that.
        def replace_function_and_get_grid(_: Any) -> Any:
            """Wrap the function that the executor calls for each program, and return the grid."""
            executor.fn = lambda **arguments: run_program(partial(function, **arguments))
            return grid

        executor.grid = replace_function_and_get_grid
        return original_execute(executor, *args, **kwargs)

    with patched(interpreter.InterpretedFunction, run=run_kernel), tuners.intercepting_tuners(run_tuner):
        yield


def _choose_options(kwargs: dict[str, Any], configs: list[Any]) -> dict[str, Any]:
    """Return the options with which to compile a launch that has these keyword arguments.

    Of the autotune `configs` that have the launch's constants, the one with the most warps gives them. The interpreter
    takes an autotuner's first config, which often has a single warp.
    """
    alike = [config for config in configs if all(kwargs.get(name) == value for name, value in config.kwargs.items())]
    if alike:
        kwargs = kwargs | max(alike, key=lambda config: config.num_warps).all_kwargs()
    return {name: kwargs[name] for name in _LAYOUT_OPTIONS if kwargs.get(name) is not None}


def _specialise(argument: Any) -> object:
    """Return all that Triton's compiler may learn about a run-time argument."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % _DIVISIBILITY == 0
    if isinstance(argument, tuple):
        return repr([each if isinstance(each, int) else _specialise(each) for each in argument])
    if type(argument) is int:
        return argument == 1, argument % _DIVISIBILITY == 0, -(2**31) <= argument < 2**31
    if isinstance(argument, bool | float):
        return type(argument)
    return repr(argument)


def _holds_address(argument: Any, address: int) -> bool:
    """Return whether a kernel's argument is a tensor, and an address lies between its first element and its last."""
    if not isinstance(argument, torch.Tensor) or not argument.numel():
        return False
    last = sum((size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True))
    return 0 <= address - argument.data_ptr() < (last + 1) * argument.element_size()

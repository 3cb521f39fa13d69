"""Observes the launches of Triton kernels, and describes the kernels that one call launches."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from ...patching import patched
from ...records.measurement import MAX_CONSTANT_LENGTH, GpuKernel
from ..base import Prepare
from . import interpreter
from .guard import Feature, allows, internal
from .ptx import code_hash, has_tf32_products, short_hash

_LAUNCH_OPTIONS = ("num_warps", "num_stages")


def watching_launches(
    on_launch: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], None],
) -> AbstractContextManager[None]:
    """Return a context in which `on_launch` is called after each Triton launch, but not after a warm-up.

    It is given the kernel's Python function, the compiled kernel, and the positional and keyword arguments.
    """

    def launch_and_report(
        function: Any, launch: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make a launch, and pass it to `on_launch`."""
        compiled = launch()
        on_launch(function, compiled, args, kwargs)
        return compiled

    return around_launches(launch_and_report)


@contextmanager
def around_launches(wrap: Callable[[Any, Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]) -> Iterator[None]:
    """Call `wrap` in place of each Triton launch in the block, but not of a warm-up.

    It is given the kernel's Python function, a function that makes the launch, and the launch's arguments.
    """
    if not allows(Feature.LAUNCHES):
        yield
        return
    if interpreter.is_installed():
        kernel_class = internal("runtime.interpreter:InterpretedFunction")
    else:
        kernel_class = internal("runtime.jit:JITFunction")
    original_run = kernel_class.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """Warm a kernel up, or pass its launch to `wrap`."""
        launch = partial(original_run, kernel, *args, **kwargs)
        return launch() if kwargs.get("warmup") else wrap(kernel.fn, launch, args, kwargs)

    with patched(kernel_class, run=run):
        yield


def describe_triton_launches(prepare: Prepare) -> dict[str, GpuKernel]:
    """Run the function that `prepare` returns, and return a description of each Triton kernel it launches, by name.

    That holds the number of launches, and the grid, constants and resources of the first one.
    """
    kernels: dict[str, GpuKernel] = {}

    def count_launch(function: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Add one to a kernel's count of launches, and describe the kernel at its first launch."""
        name = getattr(compiled, "name", function.__name__)
        try:
            known = kernels.get(name) or _describe_kernel(name, function, compiled, args, kwargs)
        except Exception:  # details that cannot be had must not fail the kernel
            known = GpuKernel(name, launches=0)
        kernels[name] = replace(known, launches=known.launches + 1)

    call = prepare()
    with watching_launches(count_launch):
        call()
    return kernels


def constexpr_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the constexpr arguments of a launch of a kernel's Python function, by name."""
    values = _arguments_by_name(function, args, kwargs)
    parameters = inspect.signature(function).parameters
    return {name: values[name] for name, parameter in parameters.items() if _is_constexpr(parameter)}


def integer_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, int]:
    """Return a launch's integer arguments that are not constexpr, by name."""
    values = _arguments_by_name(function, args, kwargs)
    parameters = inspect.signature(function).parameters
    run_time_names = [name for name, parameter in parameters.items() if not _is_constexpr(parameter)]
    return {name: values[name] for name in run_time_names if type(values[name]) is int}


def resolve_grid(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the sizes of a launch's grid, which may be a function of its arguments and of their defaults."""
    values = _arguments_by_name(function, args, kwargs)
    return values["grid"](values) if callable(values["grid"]) else values["grid"]


def uses_tf32(compiled: Any) -> bool:
    """Return whether a compiled kernel multiplies in TF32.

    In the interpreter, return whether any launch so far would have done so on a GPU.
    """
    if interpreter.is_installed():
        return interpreter.log.default_precision_dot or interpreter.log.tf32_dot
    return has_tf32_products(getattr(compiled, "asm", {}).get("ptx", ""))


def _is_constexpr(parameter: inspect.Parameter) -> bool:
    """Return whether a kernel's parameter is annotated as `tl.constexpr`."""
    return "constexpr" in str(parameter.annotation)


def _arguments_by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all of a launch's arguments and options by name, with defaults filled in and constexprs unwrapped."""
    parameters = inspect.signature(function).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    values = defaults | dict(zip(parameters, args, strict=False)) | kwargs
    return {name: getattr(value, "value", value) for name, value in values.items()}


def _describe_kernel(
    name: str, function: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> GpuKernel:
    """Describe one launch: its grid, constants and code hash, and its resources or, if interpreted, its tile sizes."""
    values = _arguments_by_name(function, args, kwargs)
    grid = resolve_grid(function, args, kwargs)
    constants = constexpr_arguments(function, args, kwargs)
    constants |= {option: values[option] for option in _LAUNCH_OPTIONS if option in kwargs}
    kernel = GpuKernel(
        name,
        launches=0,
        grid=[int(size) for size in grid],
        constants={key: re.sub(r" at 0x\w+", "", str(value))[:MAX_CONSTANT_LENGTH] for key, value in constants.items()},
    )
    if interpreter.is_installed():
        source = inspect.getsource(function)
        return replace(kernel, code=short_hash(source), tiles=_tile_sizes(source, constants))
    return replace(
        kernel,
        code=code_hash(compiled),
        registers=getattr(compiled, "n_regs", None),
        spills=getattr(compiled, "n_spills", None),
        shared_bytes=compiled.metadata.shared,
    )


def _tile_sizes(source: str, constants: dict[str, Any]) -> dict[str, int]:
    """Guess which of a kernel's constexpr arguments, `constants`, are tile sizes, and return those by name.

    They are the powers of two that are neither launch options, like `num_warps`, nor loop counts in the kernel's
    `source`.
    """
    loop_counts = re.findall(r"(?<!a)range\((?:0, *)?(\w+)\)", source)
    tiles = {}
    for name, value in constants.items():
        is_power_of_two = type(value) is int and value > 0 and value.bit_count() == 1
        if is_power_of_two and name not in loop_counts and name not in _LAUNCH_OPTIONS:
            tiles[name] = value
    return tiles

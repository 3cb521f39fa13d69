"""What Triton knows of each kernel that one call launches."""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from msgspec.structs import replace

from ...records.measurement import GpuKernel
from ..base import Prepare
from . import interpreter
from .guard import Feature, allows

# Paths and line numbers, which differ between two copies of the same code.
_DEBUG_INFORMATION = re.compile(r"^\s*\.section\s+\.debug.*|^\s*(\.loc|\.file|//|\$L__tmp)[^\n]*\n", re.M | re.S)
_TF32_INSTRUCTION = re.compile(r"mma\S*(\.|::)tf32")
_code_hashes: dict[str, str] = {}


@contextmanager
def watching_launches(on_launch: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], None]) -> Iterator[None]:
    """Show each launch: the kernel's Python function, its compiled form, and its arguments."""
    if not allows(Feature.LAUNCHES):
        yield
        return
    from triton.runtime import jit
    from triton.runtime.interpreter import InterpretedFunction

    launcher = InterpretedFunction if interpreter.is_installed() else jit.JITFunction
    run = launcher.run

    def watched(function: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = run(function, *args, **kwargs)
        if not kwargs.get("warmup"):
            on_launch(function.fn, compiled, args, kwargs)
        return compiled

    with patch.object(launcher, "run", watched):
        yield


def triton_launches(prepare: Prepare) -> dict[str, GpuKernel]:
    """Describe the kernels of one call, by name. Of several launches, the first gives the details."""
    kernels: dict[str, GpuKernel] = {}

    def note(source: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = getattr(compiled, "name", source.__name__)
        try:
            first = kernels.get(name) or _describe(name, source, compiled, args, kwargs)
        except Exception:  # details that cannot be had must not fail the kernel
            first = GpuKernel(name, launches=0)
        kernels[name] = replace(first, launches=first.launches + 1)

    call = prepare()
    with watching_launches(note):
        call()
    return kernels


def constants_of(source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give the values of a launch's constexpr arguments."""
    values, parameters = _arguments(source, args, kwargs), inspect.signature(source).parameters
    return {key: values[key] for key, each in parameters.items() if "constexpr" in str(each.annotation)}


def sizes_of(source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, int]:
    """Give the whole numbers among a launch's other arguments."""
    values, parameters = _arguments(source, args, kwargs), inspect.signature(source).parameters
    at_run_time = [key for key, parameter in parameters.items() if "constexpr" not in str(parameter.annotation)]
    return {key: values[key] for key in at_run_time if type(values[key]) is int}


def _arguments(source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(source).parameters
    values = {key: each.default for key, each in parameters.items()} | dict(zip(parameters, args, strict=False))
    return {key: getattr(value, "value", value) for key, value in (values | kwargs).items()}


def uses_tf32(compiled: Any) -> bool:
    """Whether a launch multiplies in TF32, or in the interpreter, whether one so far would on a GPU."""
    if interpreter.is_installed():
        return interpreter.log.default_precision_dot or interpreter.log.tf32_dot
    return bool(_TF32_INSTRUCTION.search(getattr(compiled, "asm", {}).get("ptx", "")))


def code_hash(compiled: Any) -> str:
    if compiled.hash not in _code_hashes:
        _code_hashes[compiled.hash] = _digest(_DEBUG_INFORMATION.sub("", compiled.asm.get("ptx", compiled.hash)))
    return _code_hashes[compiled.hash]


def _describe(name: str, source: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> GpuKernel:
    values = _arguments(source, args, kwargs)
    grid = values["grid"](values) if callable(values["grid"]) else values["grid"]
    constants = [*constants_of(source, args, kwargs), *(key for key in ("num_warps", "num_stages") if key in kwargs)]
    kernel = GpuKernel(
        name,
        launches=0,
        grid=[int(size) for size in grid],
        constants={key: re.sub(r" at 0x\w+", "", str(values[key]))[:60] for key in constants},
    )
    if interpreter.is_installed():
        text = inspect.getsource(source)
        return replace(kernel, code=_digest(text), tiles=_tile_sizes(text, {key: values[key] for key in constants}))
    return replace(
        kernel,
        code=code_hash(compiled),
        registers=getattr(compiled, "n_regs", None),
        spills=getattr(compiled, "n_spills", None),
        shared_bytes=compiled.metadata.shared,
    )


def _tile_sizes(source: str, constants: dict[str, Any]) -> dict[str, int]:
    """Pick the constants that are tile sizes: powers of two that are neither launch options nor counts of loops."""
    counts = re.findall(r"(?<!a)range\((?:0, *)?(\w+)\)", source)
    return {
        name: value
        for name, value in constants.items()
        if type(value) is int
        and value > 0
        and value.bit_count() == 1
        and name not in {*counts, "num_warps", "num_stages"}
    }


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]

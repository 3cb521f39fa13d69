"""Prepares Triton's compiler, finds the ptxas that it uses, and lets callers wrap its entry point."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .guard import Feature, allows, internal


def pin_ptxas() -> None:
    """Set `TRITON_PTXAS_PATH` to the ptxas that Triton would use now, unless it is set.

    Otherwise torch.compile would set it to its own ptxas, for the rest of the process.
    """
    if allows(Feature.COMPILER):
        with suppress(RuntimeError):  # it has none
            os.environ.setdefault("TRITON_PTXAS_PATH", internal(":knobs").nvidia.ptxas.path)


def preload() -> None:
    """Import Triton's compiler and hash its library now, so that forks need not at their first compilation."""
    if os.environ.get("TRITON_INTERPRET") == "1" or not allows(Feature.COMPILER):
        return
    internal("runtime.cache:triton_key")()


def ptxas_version(arch: int) -> dict[str, str]:
    """Return {"ptxas": version} for the ptxas that Triton uses for an architecture such as 90, or {} if it has none."""
    if allows(Feature.COMPILER):
        with suppress(RuntimeError):
            return {"ptxas": internal("backends.nvidia.compiler:get_ptxas")(arch).version}
    return {}


def wrap_compiling(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace `triton.compile` by `wrap(triton.compile)`, in each module of Triton that exposes the function."""
    if allows(Feature.COMPILER):
        for module in (internal(""), internal("compiler"), internal("compiler.compiler")):
            module.compile = wrap(module.compile)

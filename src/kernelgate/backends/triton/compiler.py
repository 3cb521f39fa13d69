"""Prepares Triton's compiler, finds the ptxas that it uses, and lets callers wrap its entry point."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .compat import nvidia_tool
from .guard import Feature, allows, internal


def pin_ptxas() -> None:
    """Set `TRITON_PTXAS_PATH` to the ptxas that Triton would use now, unless it is set.

    Otherwise torch.compile would set it to its own ptxas, for the rest of the process.
    """
    if ptxas := _find_ptxas():
        os.environ.setdefault("TRITON_PTXAS_PATH", ptxas.path)


def preload() -> None:
    """Import Triton's compiler and hash its library now, so that forks need not at their first compilation."""
    if os.environ.get("TRITON_INTERPRET") == "1" or not allows(Feature.COMPILER):
        return
    for module in (internal("runtime.cache"), internal("compiler.compiler")):
        if hasattr(module, "triton_key"):  # which module has it depends on the release
            module.triton_key()


def ptxas_version() -> dict[str, str]:
    """Return {"ptxas": version} for the ptxas that Triton uses, or {} if it has none."""
    ptxas = _find_ptxas()
    return {"ptxas": ptxas.version} if ptxas else {}


def wrap_compiling(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace `triton.compile` by `wrap(triton.compile)`, in each module of Triton that exposes the function."""
    if allows(Feature.COMPILER):
        for module in (internal(""), internal("compiler"), internal("compiler.compiler")):
            module.compile = wrap(module.compile)


def _find_ptxas() -> Any:
    """Return the `path` and `version` of the ptxas that Triton uses, or None if it has none."""
    if allows(Feature.COMPILER):
        with suppress(RuntimeError, AttributeError, ImportError):
            return nvidia_tool("ptxas")
    return None

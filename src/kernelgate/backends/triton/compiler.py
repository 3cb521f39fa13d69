"""Triton's compiler on a GPU: which ptxas it uses, and when it is at work."""

import importlib
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .guard import Feature, allows
from .older import tool


def pin_ptxas() -> None:
    """Name the ptxas that Triton would use now. Where none is named, torch.compile puts in its own for good."""
    if ptxas := _ptxas():
        os.environ.setdefault("TRITON_PTXAS_PATH", ptxas.path)


def preload() -> None:
    """Do what each process's first compilation would: above all, hash Triton's own library."""
    if os.environ.get("TRITON_INTERPRET") != "1" and allows(Feature.COMPILER):
        for module in ("triton.runtime.cache", "triton.compiler.compiler"):
            getattr(importlib.import_module(module), "triton_key", str)()


def ptxas_version() -> dict[str, str]:
    return {"ptxas": ptxas.version} if (ptxas := _ptxas()) else {}


def wrap_compiling(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    if allows(Feature.COMPILER):
        import triton

        for module in (triton, triton.compiler, triton.compiler.compiler):
            module.compile = wrap(module.compile)


def _ptxas() -> Any:
    if allows(Feature.COMPILER):
        with suppress(RuntimeError, AttributeError, ImportError):  # it has none
            return tool("ptxas")
    return None

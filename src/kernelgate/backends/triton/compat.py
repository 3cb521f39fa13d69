"""Reads and sets the parts of Triton whose interface differs between releases."""

import inspect
import os
from types import SimpleNamespace
from typing import Any

from .guard import has_internal, internal


def allow_cache_hits() -> None:
    """Let this process reuse cached Triton kernels, while its children still inherit `TRITON_ALWAYS_COMPILE=1`.

    This does nothing on Triton 3.3, which has no such setting.
    """
    if has_internal(":knobs"):
        internal(":knobs").compilation.always_compile = False
        os.environ["TRITON_ALWAYS_COMPILE"] = "1"  # setting the knob has set the variable too


def has_overridden_stages() -> bool:
    """Return whether a hook or a folder of hand-edited IR takes part in Triton's compiling."""
    if not has_internal(":knobs"):
        return os.environ.get("TRITON_KERNEL_OVERRIDE") == "1"
    knobs = internal(":knobs")
    hook = getattr(knobs.runtime, "add_stages_inspection_hook", None)
    return bool(hook or knobs.compilation.override)


def parse_type(name: str) -> Any:
    """Return the Triton type that a signature spells as `name`, such as "fp32"."""
    str_to_ty = internal("language:str_to_ty")
    if len(inspect.signature(str_to_ty).parameters) == 1:
        return str_to_ty(name)
    return str_to_ty(name, None)


def nvidia_tool(name: str) -> Any:
    """Return an object with the `path` and `version` of an NVIDIA program that Triton uses, such as "ptxas"."""
    if has_internal(":knobs"):
        return getattr(internal(":knobs").nvidia, name)
    path, version = internal("backends.nvidia.compiler:_path_to_binary")(name)
    return SimpleNamespace(path=path, version=version)

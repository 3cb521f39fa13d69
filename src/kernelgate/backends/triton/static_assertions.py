"""Finds whose `tl.static_assert` has failed, since Triton's own library of functions has some too."""

import sys
import traceback

from .guard import Feature, allows, internal


def is_projects_static_assertion(error: BaseException) -> bool:
    """Return whether an exception is a failed `tl.static_assert` in a function that is not one of Triton's own."""
    if not type(error).__module__.startswith("triton.") or not allows(Feature.AUTOTUNING):
        return False
    if not isinstance(error, internal("compiler.errors:CompileTimeAssertionFailure")):
        return False
    # The compiler gives the source of the function that asserts, and no traceback.
    if source := getattr(error, "src", None):
        return source not in _list_library_sources()
    # In the interpreter, that function has called the one that raises.
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return len(modules) < 2 or not modules[-2].startswith("triton.")


def _list_library_sources() -> list[str]:
    """Return the source of each function, such as `tl.sort`, that Triton's language has written in itself."""
    jit_function = internal("runtime.jit:JITFunction")
    sources = []
    for name, module in list(sys.modules.items()):
        if name.startswith("triton.language"):
            sources += [value.src for value in vars(module).values() if isinstance(value, jit_function)]
    return sources

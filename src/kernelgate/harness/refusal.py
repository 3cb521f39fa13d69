"""Tells a kernel that rejects its arguments on purpose from one that breaks on them."""

import dis
import re
from types import TracebackType

from .torch_internals import is_assertion_helper

_REJECTION_MESSAGE = re.compile(
    r"contiguous|\bstrides?\b|\baligned\b|not supported|unsupported"
    r"|second time|inplace operation|in-place|retain_graph|donated buffer",  # autograd's own refusals
    re.IGNORECASE,
)
_ACCIDENT_MESSAGE = re.compile(
    r"view size is not compatible|CUDA error|Triton Error|InterpreterError|single memory location"
)


def is_deliberate_rejection(error: BaseException) -> bool:
    """Return whether an exception rejects a call on purpose.

    It does if it comes from the project's own `raise` or `assert`, or if its message names what is not accepted.
    """
    if _ACCIDENT_MESSAGE.search(f"{type(error).__name__} {error}"):
        return isinstance(error.__cause__, AssertionError)  # a static assertion, in the interpreter
    if isinstance(error, NotImplementedError) or type(error).__name__ == "CompileTimeAssertionFailure":
        return True
    assert error.__traceback__ is not None
    return _ends_in_explicit_raise(error.__traceback__) or bool(_REJECTION_MESSAGE.search(str(error)))


def _ends_in_explicit_raise(traceback: TracebackType) -> bool:
    """Return whether a traceback ends in `torch._check`, or in a `raise` or `assert` outside torch and Triton."""
    while traceback.tb_next:
        traceback = traceback.tb_next
    frame = traceback.tb_frame
    if dis.opname[frame.f_code.co_code[traceback.tb_lasti]] != "RAISE_VARARGS":
        return False
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in ("torch", "triton") or is_assertion_helper(frame)

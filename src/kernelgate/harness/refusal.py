"""Tells a kernel that declines a call from one that trips over it."""

import dis
import re

_DECLINES = re.compile(
    r"contiguous|\bstrides?\b|\baligned\b|not supported|unsupported"
    r"|second time|inplace operation|in-place|retain_graph|donated buffer",  # autograd's own refusals
    re.IGNORECASE,
)
_TRIPS = re.compile(r"view size is not compatible|CUDA error|Triton Error|InterpreterError|single memory location")


def is_deliberate(error: BaseException) -> bool:
    """The project's own `raise` or `assert`, or a message that names what is not accepted."""
    if _TRIPS.search(f"{type(error).__name__} {error}"):
        return isinstance(error.__cause__, AssertionError)  # a static assertion, in the interpreter
    if isinstance(error, NotImplementedError) or type(error).__name__ == "CompileTimeAssertionFailure":
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last is not None
    frame = last.tb_frame
    is_raise = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_torch_check = frame.f_code.co_name in ("_check_with", "_assert")
    return (is_raise and (package not in ("torch", "triton") or is_torch_check)) or bool(_DECLINES.search(str(error)))

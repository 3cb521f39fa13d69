"""Finds out which Python code runs. No other module sets the interpreter's trace or profile hooks.

Each question gets the cheapest hook that can answer it:

- Which functions ran? `recording_called_code` uses cProfile, which calls no Python code for each call.
- Which lines ran? `LineTracer` uses `sys.settrace`, the only hook that sees lines.
- Which compiled functions were called, and from where? `profiling` uses `sys.setprofile`, which shows their callers.
"""

import cProfile
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

# Takes a frame, the name of an event and the event's argument, as `sys.settrace` and `sys.setprofile` define them.
TraceFunction = Callable[[FrameType, str, Any], Any]


@contextmanager
def recording_called_code(called: list[CodeType]) -> Iterator[None]:
    """Add to `called` the code of each Python function that runs inside the block, or in a thread started there."""
    profile = cProfile.Profile(subcalls=False, builtins=False)
    called_in_threads: set[CodeType] = set()
    threading.setprofile(lambda frame, *_: called_in_threads.add(frame.f_code))
    profile.enable()
    try:
        yield
    finally:
        profile.disable()
        threading.setprofile(None)
        called.extend(called_in_threads)
        called.extend(entry.code for entry in profile.getstats() if isinstance(entry.code, CodeType))


class LineTracer:
    """Switches a trace function on and off, and in between restores the previous one, such as a debugger's.

    `on_call` sees each new frame. It returns the function that is to see that frame's lines, or None.
    """

    def __init__(self, on_call: TraceFunction) -> None:
        self._on_call = on_call
        self._previous = sys.gettrace()

    def start(self) -> None:
        """Trace the frames that this thread enters from now on."""
        sys.settrace(self._on_call)

    def stop(self) -> None:
        """Restore the previous trace function, if this tracer is the active one."""
        if sys.gettrace() is self._on_call:
            sys.settrace(self._previous)

    def __enter__(self) -> None:
        """Start tracing."""
        self.start()

    def __exit__(self, *_: object) -> None:
        """Restore the previous trace function."""
        # Not `stop`: Python removes a trace function that raises, and the previous one must come back then too.
        sys.settrace(self._previous)


@contextmanager
def profiling(on_event: TraceFunction) -> Iterator[None]:
    """Show `on_event` each call and return inside the block, compiled ones too, unless a profiler is active already."""
    if sys.getprofile():
        yield
        return
    sys.setprofile(on_event)
    try:
        yield
    finally:
        stop_profiling()


def stop_profiling() -> None:
    """Remove this thread's profile function, which ends a `profiling` block's events early."""
    sys.setprofile(None)


def remove_all_hooks() -> None:
    """Remove this thread's trace and profile functions, as a forked child must so that it runs at full speed."""
    sys.settrace(None)
    sys.setprofile(None)

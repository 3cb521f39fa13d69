"""Finds out which Python code runs. No other module sets the interpreter's trace or profile hooks.

Each question gets the cheapest hook that can answer it:

- Which functions ran? `recording_called_code` uses cProfile, which calls no Python code for each call.
- Which lines of some functions ran? `make_line_watcher` uses `sys.monitoring`, which leaves all other functions at full
  speed. Python 3.11 has only `sys.settrace`, under which they take two to three times as long.
- Which branches were taken? `tracing_frames` uses `sys.settrace`, which shows each frame's lines in their order.
- Which compiled functions were called, and from where? `profiling` uses `sys.setprofile`, which shows their callers.
"""

import cProfile
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, Protocol

# Takes a frame, the name of an event and the event's argument, as `sys.settrace` and `sys.setprofile` define them.
TraceFunction = Callable[[FrameType, str, Any], Any]
# Takes a function's code, and the number of the line that is about to run.
LineCallback = Callable[[CodeType, int], None]

_monitoring: Any = getattr(sys, "monitoring", None)
# Python sets 0, 1, 2 and 5 aside for debuggers, profilers and the like, and Hypothesis takes 3.
_MONITORING_TOOL = 4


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


class LineWatcher(Protocol):
    """Reports the lines that one thread runs in the watched functions, whenever it is switched on."""

    def start(self) -> None:
        """Report the lines of the functions that this thread enters from now on, and of those entered before a stop."""

    def stop(self) -> None:
        """Report no lines until the next start."""

    def close(self) -> None:
        """Stop, and leave no hook behind that could slow a later measurement."""


def make_line_watcher(is_watched: Callable[[CodeType], bool], on_line: LineCallback) -> LineWatcher:
    """Return a stopped watcher that calls `on_line` for each line of the functions whose code `is_watched`.

    `is_watched` must always give the same answer for the same code. Only one watcher may be in use at a time.
    """
    if _monitoring:
        return _MonitoringWatcher(is_watched, on_line)
    return _TracingWatcher(is_watched, on_line)


class _MonitoringWatcher:
    """A `LineWatcher` that looks at each function once, and then gets events only from those that are watched."""

    def __init__(self, is_watched: Callable[[CodeType], bool], on_line: LineCallback) -> None:
        self._is_watched = is_watched
        self._on_line = on_line
        self._is_registered = False
        self._instrumented: list[CodeType] = []
        # The thread whose lines are reported, or None while stopped.
        self._thread: int | None = None

    def start(self) -> None:
        """Switch the watcher on for this thread, and register it with Python if this is the first time."""
        entry_events = (_monitoring.events.PY_START, _monitoring.events.PY_RESUME)
        if not self._is_registered:
            _monitoring.use_tool_id(_MONITORING_TOOL, "kernelgate")
            self._is_registered = True
            for event in entry_events:
                _monitoring.register_callback(_MONITORING_TOOL, event, self._on_entry_event)
            _monitoring.register_callback(_MONITORING_TOOL, _monitoring.events.LINE, self._on_line_event)
            _monitoring.restart_events()  # an earlier watcher may have watched other functions
        self._thread = threading.get_ident()
        _monitoring.set_events(_MONITORING_TOOL, sum(entry_events))

    def stop(self) -> None:
        """Switch the watcher off."""
        if self._thread is not None:
            self._thread = None
            _monitoring.set_events(_MONITORING_TOOL, _monitoring.events.NO_EVENTS)

    def close(self) -> None:
        """Switch the watcher off, restore the watched functions, and unregister it."""
        self.stop()
        while self._instrumented:
            _monitoring.set_local_events(_MONITORING_TOOL, self._instrumented.pop(), _monitoring.events.NO_EVENTS)
        if self._is_registered:
            _monitoring.free_tool_id(_MONITORING_TOOL)
            self._is_registered = False

    def _on_entry_event(self, code: CodeType, _offset: int) -> object:
        """Ask for the lines of a function that is entered, if it is watched, and for no more events of its entry."""
        if self._is_watched(code):
            self._instrumented.append(code)
            _monitoring.set_local_events(_MONITORING_TOOL, code, _monitoring.events.LINE)
        return _monitoring.DISABLE

    def _on_line_event(self, code: CodeType, line_number: int) -> None:
        """Report a line of a watched function, if the watcher is switched on for the thread that runs it."""
        if threading.get_ident() == self._thread:
            self._on_line(code, line_number)


class _TracingWatcher:
    """A `LineWatcher` that looks at every call. A stop restores any other trace function, such as a debugger's."""

    def __init__(self, is_watched: Callable[[CodeType], bool], on_line: LineCallback) -> None:
        self._is_watched = is_watched
        self._on_line = on_line
        self._previous = sys.gettrace()

    def start(self) -> None:
        """Switch the watcher on for this thread."""
        sys.settrace(self._on_call)

    def stop(self) -> None:
        """Restore the previous trace function, if this watcher's is the active one."""
        if sys.gettrace() == self._on_call:
            sys.settrace(self._previous)

    def close(self) -> None:
        """Switch the watcher off."""
        self.stop()

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> TraceFunction | None:
        """Return the function that is to see a new frame's lines, or None if the frame is not watched."""
        return self._on_frame_event if self._is_watched(frame.f_code) else None

    def _on_frame_event(self, frame: FrameType, event: str, _argument: Any) -> TraceFunction:
        """Report the line that a watched frame is about to run."""
        if event == "line":
            self._on_line(frame.f_code, frame.f_lineno)
        return self._on_frame_event


@contextmanager
def tracing_frames(on_call: TraceFunction) -> Iterator[None]:
    """Show `on_call` each frame that is entered inside the block. It returns the function that is to see its lines."""
    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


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

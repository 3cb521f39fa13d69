"""Records what a request's calls of the kernel launch, and which of the project's lines they run."""

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from msgspec.structs import replace

from ..backends.triton import statements
from ..backends.triton.guard import Feature, allows
from ..harness import blame
from ..harness.importing import Importer
from ..records.adoption import Lines, is_test_code
from ..records.plan import ChangedLine
from ..records.requests import Acting, RecordedLaunch
from ..records.result import Result


class Recorder:
    """It notes which of the changed `lines` run, and with `notes_every_line`, all others outside the tests too.

    With neither, it does not note the names of kernels.
    """

    def __init__(
        self,
        importer: Importer,
        lines: list[ChangedLine] | None,
        records_launches: bool,
        notes_every_line: bool = False,
    ) -> None:
        self._importer, self._records_launches, self._notes_every_line = importer, records_launches, notes_every_line
        self._notes_lines = lines is not None or notes_every_line
        self._ran: Lines = defaultdict(set)
        self._recently_launched: set[str] = set()
        self._unseen: defaultdict[str | None, set[ChangedLine]] = defaultdict(set)
        for line in lines or ():
            self._unseen[line.path].add(line)
        self._reached: list[ChangedLine] = []
        self._launched: set[str] = set()
        self._launches: dict[tuple[str, bytes | None], RecordedLaunch] = {}
        self._compiled: list[Any] = []
        self._check = "accuracy"
        self._paths: dict[str, str | None] = {}
        self._other_tracer = sys.gettrace()
        # How many reasons there are not to trace at present.
        self._pauses = 0

    @property
    def launches(self) -> list[RecordedLaunch]:
        return list(self._launches.values())

    @property
    def may_miss_launches(self) -> bool:
        """Whether torch.compile may have launched copies of the project's kernels, which cannot be seen."""
        from torch._dynamo.utils import counters

        return self._notes_lines and bool(counters["stats"])

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            if self._notes_lines or self._records_launches:
                hooks.enter_context(statements.around_interpreted_launches(self._interpreted_launch))
                blame.listeners.append(self._follow)
                hooks.callback(blame.listeners.remove, self._follow)
            if self._notes_lines:
                for listeners in (blame.compile_listeners, self._importer.third_party_import_listeners):
                    listeners.append(self._pause)
                    hooks.callback(listeners.remove, self._pause)
                hooks.enter_context(statements.before_compiled_launches(self._note_compiled_launch))
            yield

    def take_lines(self) -> Lines:
        """Give the lines that have run since the last call."""
        self._read_compiled_kernels()
        ran, self._ran = self._ran, defaultdict(set)
        return dict(ran)

    def take_kernels(self) -> set[str]:
        """Name the project's kernels that were launched since the last call."""
        launched, self._recently_launched = self._recently_launched, set()
        return launched

    def checkpoint(self) -> Callable[[], None]:
        """Give a function that forgets the changed lines and the launches from now on, as of a test that fails."""
        self._read_compiled_kernels()
        count, launches = len(self._reached), dict(self._launches)

        def forget() -> None:
            self._read_compiled_kernels()
            self._launches = launches
            for line in self._reached[count:]:
                self._unseen[line.path].add(line)
            del self._reached[count:]

        return forget

    def noted_in(self, result: Result) -> Result:
        self._read_compiled_kernels()
        reached = defaultdict(list)
        for line in sorted(self._reached, key=lambda line: line.first):
            reached[line.path].append(line.first)
        return replace(result, launched=sorted(self._launched), reached=dict(reached))

    def _follow(self, acting: Acting) -> None:
        """Trace only the kernel's own calls, and only while there are lines left to see."""
        self._check = acting.check or "accuracy"
        self._trace_if_wanted()

    def _pause(self, step: int) -> None:
        self._pauses += step
        self._trace_if_wanted()

    @contextmanager
    def _untraced(self) -> Iterator[None]:
        """Spare Triton's own code the tracing, which makes it several times slower."""
        self._pause(+1)
        try:
            yield
        finally:
            self._pause(-1)

    def _trace_if_wanted(self) -> None:
        if blame.is_calling_the_kernel() and self._wants_lines and not self._pauses:
            sys.settrace(self._trace_call)
        elif sys.gettrace() == self._trace_call:
            sys.settrace(self._other_tracer)

    @property
    def _wants_lines(self) -> bool:
        return self._notes_every_line or any(self._unseen.values())

    def _path_of(self, file: str) -> str | None:
        """Give the path of a file whose lines are to be noted."""
        if file not in self._paths:
            path = self._importer.side.path_of(file) if os.path.isabs(file) else None
            is_wanted = path and (self._unseen[path] or (self._notes_every_line and not is_test_code(path)))
            self._paths[file] = path if is_wanted else None
        return self._paths[file]

    def _note_kernel(self, function: Any) -> None:
        is_an_ordinary_call = self._check == "accuracy"
        if (
            self._notes_lines
            and is_an_ordinary_call
            and self._importer.is_own(function.__module__ or "", function.__code__.co_filename)
        ):
            self._launched.add(function.__name__)
            self._recently_launched.add(function.__name__)

    @contextmanager
    def _interpreted_launch(self, function: Any, record: Callable[[], bytes | None]) -> Iterator[None]:
        if not blame.is_calling_the_kernel():
            yield
            return
        self._note_kernel(function)
        with self._untraced(), statements.interpreted_statements() as positions:
            # That check allows a kernel to refuse its dtypes by not compiling.
            if self._records_launches and self._check != "dtypes" and allows(Feature.ABSENT_GPU):
                launch = RecordedLaunch(function.__name__, self._check, record())
                self._launches.setdefault((launch.kernel, launch.record), launch)
            try:
                yield
            finally:
                self._reach_all(positions)

    def _note_compiled_launch(self, function: Any, compiled: Any) -> None:
        if blame.is_calling_the_kernel():
            self._note_kernel(function)
            if compiled not in self._compiled:
                self._compiled.append(compiled)

    def _read_compiled_kernels(self) -> None:
        while self._compiled and self._wants_lines:
            with self._untraced():
                self._reach_all(statements.compiled_statements(self._compiled.pop()))

    def _trace_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Follow the lines of wrappers. Those of kernels are known more cheaply."""
        code = frame.f_code
        if not self._paths.get(code.co_filename, True):  # nearly every call ends here
            return None
        is_a_function = code.co_flags & inspect.CO_NEWLOCALS  # and not the body of a module or a class
        return self._trace_line if self._path_of(code.co_filename) and is_a_function else None

    def _trace_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self._reach(self._paths[frame.f_code.co_filename], frame.f_lineno, sys.maxsize)
        return self._trace_line

    def _reach_all(self, positions: Iterable[statements.Position]) -> None:
        for file, line, column in positions:
            self._reach(self._path_of(file), line, column)

    def _reach(self, path: str | None, number: int, column: int) -> None:
        if not path:
            return
        self._ran[path].add(number)
        unseen = self._unseen[path]
        for line in [line for line in unseen if (line.first, line.column) <= (number, column) and number <= line.last]:
            unseen.remove(line)
            self._reached.append(line)

"""Records what a request's calls of the kernel launch, and which of the project's lines they run."""

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

from msgspec.structs import replace

from ..backends.triton import launch_records, statements
from ..backends.triton.guard import Feature, allows
from ..harness import blame, torch_internals
from ..harness.importing import Importer
from ..harness.tracing import make_line_watcher
from ..patching import patched
from ..records.adoption import Lines, is_test_code
from ..records.plan import ChangedLine
from ..records.requests import BlameContext, RecordedLaunch
from ..records.result import Result


class Recorder:
    """Records which Triton kernels one request launches, and which of the project's lines it runs.

    It watches the `changed_lines`, and with `records_every_line`, all other lines outside the tests too. If
    `changed_lines` is None and that flag is off, it records neither lines nor the names of kernels. With
    `records_launches`, it also keeps each interpreted launch, so that another process can compile it.
    """

    def __init__(
        self,
        importer: Importer,
        changed_lines: list[ChangedLine] | None,
        records_launches: bool,
        records_every_line: bool = False,
    ) -> None:
        self._importer = importer
        self._records_launches = records_launches
        self._records_every_line = records_every_line
        self._records_lines = changed_lines is not None or records_every_line
        self._current_check = "accuracy"

        self._line_watcher = make_line_watcher(self._is_watched_function, self._mark_line_reached)
        # How many reasons there are not to trace at present.
        self._pauses = 0
        # For each file that has been seen, its path in the project if its lines are watched, and otherwise None.
        self._watched_paths: dict[str, str | None] = {}
        self._recent_lines: Lines = defaultdict(set)
        self._unreached = _group_by_path(changed_lines or [])
        self._reached: list[ChangedLine] = []

        self._kernel_names: set[str] = set()
        self._recent_kernel_names: set[str] = set()
        self._launches: dict[tuple[str, bytes | None, tuple[bytes, ...]], RecordedLaunch] = {}
        self._is_tuning = False
        # Compiled kernels that were launched, and whose lines have not been read yet.
        self._unread_kernels: list[Any] = []

    @property
    def launches(self) -> list[RecordedLaunch]:
        """Return the distinct kernel launches recorded under Triton's CPU interpreter, to be compiled later."""
        return list(self._launches.values())

    @property
    def may_miss_launches(self) -> bool:
        """Return whether torch.compile may have launched copies of the project's kernels, which cannot be seen."""
        return self._records_lines and torch_internals.has_compiled_a_graph()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record which Triton kernels the code under test launches inside the block, and which source lines it runs."""
        with ExitStack() as hooks:
            hooks.callback(self._line_watcher.close)
            if self._records_lines or self._records_launches:
                hooks.enter_context(statements.around_interpreted_launches(self._recording_interpreted_launch))
                blame.party_listeners.append(self._on_party_change)
                hooks.callback(blame.party_listeners.remove, self._on_party_change)
            if self._records_launches:
                hooks.enter_context(launch_records.around_tuning(self._recording_tuned_launch))
            if self._records_lines:
                for listeners in (blame.compile_listeners, self._importer.third_party_import_listeners):
                    listeners.append(self._adjust_pauses)
                    hooks.callback(listeners.remove, self._adjust_pauses)
                hooks.enter_context(statements.before_compiled_launches(self._record_compiled_launch))
            yield

    def take_lines(self) -> Lines:
        """Return the lines that have run since the last call of this method, by the path of their file."""
        self._read_compiled_kernels()
        lines, self._recent_lines = self._recent_lines, defaultdict(set)
        return dict(lines)

    def take_kernels(self) -> set[str]:
        """Return the names of the project's kernels that were launched since the last call of this method."""
        names, self._recent_kernel_names = self._recent_kernel_names, set()
        return names

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that rolls this recorder back to its present state, so that a failed test does not count.

        It forgets the kernel launches recorded since, and marks the diff's lines that first ran since as not yet run.
        """
        self._read_compiled_kernels()
        reached_count, launches = len(self._reached), dict(self._launches)

        def roll_back() -> None:
            """Forget the kernel launches, and the executed lines of the diff, recorded since the checkpoint."""
            self._read_compiled_kernels()
            self._launches = launches
            for line in self._reached[reached_count:]:
                self._unreached[line.path].add(line)
            del self._reached[reached_count:]

        return roll_back

    def annotate(self, result: Result) -> Result:
        """Return a copy of a result that lists the kernels that were launched and the changed lines that ran."""
        self._read_compiled_kernels()
        reached = defaultdict(list)
        for line in sorted(self._reached, key=lambda line: line.first):
            reached[line.path].append(line.first)
        return replace(result, launched=sorted(self._kernel_names), reached=dict(reached))

    def _on_party_change(self, acting: BlameContext) -> None:
        """Switch line tracing on or off when control passes between the kernel under test and other code.

        `acting` says whose code runs now, and for which check. That check's name is kept, to label later launches.
        """
        self._current_check = acting.check or "accuracy"
        self._update_tracing()

    def _adjust_pauses(self, step: int) -> None:
        """Pause line tracing if `step` is +1, and end one such pause if it is -1."""
        self._pauses += step
        self._update_tracing()

    @contextmanager
    def _tracing_paused(self) -> Iterator[None]:
        """Pause line tracing inside the block, since it makes Triton's own code several times slower."""
        self._adjust_pauses(+1)
        try:
            yield
        finally:
            self._adjust_pauses(-1)

    def _update_tracing(self) -> None:
        """Start or stop the tracing of executed Python lines, according to whether it is needed now.

        It is needed while the kernel under test is being called and there are still lines to watch for, unless paused.
        """
        if blame.is_calling_the_kernel() and self._has_lines_to_watch and not self._pauses:
            self._line_watcher.start()
        else:
            self._line_watcher.stop()

    @property
    def _has_lines_to_watch(self) -> bool:
        """Return whether to go on tracing lines: all are to be recorded, or one in the diff has not run yet."""
        return self._records_every_line or any(self._unreached.values())

    def _watched_path(self, file: str) -> str | None:
        """Return a file's path in the project if its lines are to be recorded, and otherwise None."""
        if file not in self._watched_paths:
            path = self._importer.side.path_of(file) if os.path.isabs(file) else None
            is_watched = path and (self._unreached[path] or (self._records_every_line and not is_test_code(path)))
            self._watched_paths[file] = path if is_watched else None
        return self._watched_paths[file]

    def _record_kernel_name(self, function: Any) -> None:
        """Add a launched Triton function's name to those that the result lists, if the project defines it.

        Only launches during the accuracy check count, since the other checks call the kernel in unusual ways.
        """
        if not self._records_lines or self._current_check != "accuracy":
            return
        if self._importer.is_own(function.__module__ or "", function.__code__.co_filename):
            self._kernel_names.add(function.__name__)
            self._recent_kernel_names.add(function.__name__)

    @contextmanager
    def _recording_interpreted_launch(self, function: Any, serialize: Callable[[], bytes | None]) -> Iterator[None]:
        """Record the launch of `function` that Triton's interpreter runs inside the block: its name and executed lines.

        If launches are kept for compiling later, `serialize()` gives the bytes that describe this one and its
        arguments.
        """
        if not blame.is_calling_the_kernel():
            yield
            return
        self._record_kernel_name(function)
        with self._tracing_paused(), statements.interpreted_statements() as positions:
            # The dtypes check allows a kernel to refuse a dtype by not compiling.
            if self._records_launches and self._current_check != "dtypes" and allows(Feature.COMPILING_WITHOUT_GPU):
                self._keep_launch(function.__name__, serialize())
            try:
                yield
            finally:
                self._mark_positions_reached(positions)

    @contextmanager
    def _recording_tuned_launch(self, function: Any, serialize: Callable[[], tuple[bytes, ...]]) -> Iterator[None]:
        """Keep an autotuner's launch of `function` with each of its configs, of which one must fit the GPU."""
        if blame.is_calling_the_kernel() and self._current_check == "accuracy":
            with self._tracing_paused():
                configs = serialize()
            self._keep_launch(function.__name__, configs[0] if configs else None, configs)
        with patched(self, _is_tuning=True):
            yield

    def _keep_launch(self, kernel: str, record: bytes | None, configs: tuple[bytes, ...] = ()) -> None:
        """Keep the launch that is under way for compiling, unless one like it is kept already."""
        if (kernel, record, configs) not in self._launches:
            self._launches[kernel, record, configs] = RecordedLaunch(
                kernel, self._current_check, record, configs, self._is_tuning, launch_records.may_be_retried()
            )

    def _record_compiled_launch(self, function: Any, compiled: Any) -> None:
        """Record the name of a kernel that is launched on a GPU, and keep its compiled code to read its lines later."""
        if blame.is_calling_the_kernel():
            self._record_kernel_name(function)
            if compiled not in self._unread_kernels:
                self._unread_kernels.append(compiled)

    def _read_compiled_kernels(self) -> None:
        """Mark as reached the source lines that were compiled into the kernels which have been launched on a GPU."""
        while self._unread_kernels and self._has_lines_to_watch:
            with self._tracing_paused():
                self._mark_positions_reached(statements.compiled_statements(self._unread_kernels.pop()))

    def _is_watched_function(self, code: CodeType) -> bool:
        """Return whether some code is a function in a watched file, and not the body of a module or a class.

        This serves the kernels' Python wrappers. The lines of the kernels themselves are known more cheaply.
        """
        if not self._watched_paths.get(code.co_filename, True):  # nearly every call ends here
            return False
        return bool(self._watched_path(code.co_filename) and code.co_flags & inspect.CO_NEWLOCALS)

    def _mark_line_reached(self, code: CodeType, line_number: int) -> None:
        """Mark as reached the line that a watched function is about to run."""
        self._mark_reached(self._watched_paths[code.co_filename], line_number, sys.maxsize)

    def _mark_positions_reached(self, positions: Iterable[statements.Position]) -> None:
        """Record as executed each (file, line, column) in `positions`, if its file is one whose coverage is tracked."""
        for file, line_number, column in positions:
            self._mark_reached(self._watched_path(file), line_number, column)

    def _mark_reached(self, path: str | None, line_number: int, column: int) -> None:
        """Record that the code at this line and column of a file has run, for the coverage of the change under test.

        Each changed line whose span includes that position is moved from unreached to reached. A `path` of None is
        ignored.
        """
        if not path:
            return
        self._recent_lines[path].add(line_number)
        unreached = self._unreached[path]
        position = line_number, column
        for line in [line for line in unreached if (line.first, line.column) <= position and line_number <= line.last]:
            unreached.remove(line)
            self._reached.append(line)


def _group_by_path(lines: Iterable[ChangedLine]) -> defaultdict[str, set[ChangedLine]]:
    """Return changed lines grouped by the path of their file."""
    by_path = defaultdict(set)
    for line in lines:
        by_path[line.path].add(line)
    return by_path

"""Finds which of the project's files a run of tests or of a script depends on."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ...harness.importing import Importer
from ...harness.sides import file_of
from ...records.adoption import Lines, UsedCode, union_of_lines


class UsageLog:
    """Logs the data files that one process reads, and the lines that run there outside any test.

    What happens only once in a process, such as an import, is counted for every later run too.
    """

    def __init__(self, importer: Importer) -> None:
        """Install the audit hook that sees files being opened. It stays for the life of the process."""
        self._importer = importer
        self._opened_files: set[str] = set()
        self._lines: Lines = {}
        self._is_recording = False
        sys.addaudithook(self._on_audit_event)

    @contextmanager
    def record_opened_files(self) -> Iterator[None]:
        """Log the data files that are opened for reading inside the block."""
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False

    def summarise(self, modules: Iterable[str], lines: Lines) -> UsedCode:
        """Return the project's files that a run depends on, and the lines that ran in them outside any test.

        The files are those that the named `modules` import, directly or not, and the data files that were read. `lines`
        are the lines that have just run outside any test, and are added to those of earlier runs.
        """
        self._lines = union_of_lines(self._lines, lines)
        files = {file_of(sys.modules[name]) for name in self._importer.transitive_imports(modules)}
        files |= {file for file in self._opened_files if os.path.isfile(file)}
        paths = set()
        for file in filter(None, files):
            if path := self._importer.side.path_of(file):
                paths.add(path)
        return UsedCode(paths, {path: numbers for path, numbers in self._lines.items() if path in paths})

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Log a file that is opened read-only while recording, unless it is Python code. For `sys.addaudithook`."""
        if self._is_recording and event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            file = os.path.abspath(os.fsdecode(arguments[0]))
            is_read_only = arguments[2] & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and not file.endswith((".py", ".pyc")):
                self._opened_files.add(file)

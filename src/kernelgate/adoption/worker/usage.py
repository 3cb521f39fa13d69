"""Notes which of the project's files a run of tests or of a script depends on."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ...harness.importing import Importer
from ...harness.sides import file_of
from ...records.adoption import Lines, Used, joined_lines


class UsageLog:
    """One for a process. What happens only once there, such as an import, is counted for every later run too."""

    def __init__(self, importer: Importer) -> None:
        self._importer = importer
        self._opened: set[str] = set()
        self._lines: Lines = {}
        self._is_listening = False
        sys.addaudithook(self._audit)

    @contextmanager
    def noting(self) -> Iterator[None]:
        self._is_listening = True
        try:
            yield
        finally:
            self._is_listening = False

    def of(self, modules: Iterable[str], lines: Lines) -> Used:
        """Sum up what these modules use, given the lines that ran outside any test."""
        self._lines = joined_lines(self._lines, lines)
        files = {file_of(sys.modules[name]) for name in self._importer.closure(modules)}
        files |= {file for file in self._opened if os.path.isfile(file)}
        paths = {path for file in files if file and (path := self._importer.side.path_of(file))}
        return Used(paths, {path: numbers for path, numbers in self._lines.items() if path in paths})

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_listening and event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            file = os.path.abspath(os.fsdecode(arguments[0]))
            if arguments[2] & os.O_ACCMODE == os.O_RDONLY and not file.endswith((".py", ".pyc")):
                self._opened.add(file)

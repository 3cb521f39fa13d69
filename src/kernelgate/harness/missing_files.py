"""Notices which of the project's files its code tries to read on a cluster's node, and does not find there."""

import os
import sys
from pathlib import Path
from typing import Any


class MissingFileLog:
    """Logs the paths under `root` that do not exist when Python opens them for reading."""

    def __init__(self, root: Path) -> None:
        """Install the audit hook that sees files being opened. It stays for the life of the process."""
        self._prefix = f"{root}{os.sep}"
        self._paths: set[str] = set()
        sys.addaudithook(self._on_audit_event)

    def take(self) -> list[str]:
        """Return the paths from the root that were missed since the last call."""
        paths, self._paths = self._paths, set()
        return sorted(paths)

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Log a file that is about to be read and does not exist, unless it is cached bytecode."""
        if event != "open" or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        file = os.path.abspath(os.fsdecode(arguments[0]))
        is_read = arguments[2] & os.O_ACCMODE == os.O_RDONLY
        if is_read and file.startswith(self._prefix) and not file.endswith(".pyc") and not os.path.exists(file):
            self._paths.add(file.removeprefix(self._prefix))

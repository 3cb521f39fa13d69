"""Reads and writes run files, and adds runs to a store."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ..records.run import RUN_FORMAT, Run
from . import files
from .migration import RUN_MIGRATIONS

T = TypeVar("T")

_EXPENDABLE_SUFFIX = ".auto.json"
_MOST_EXPENDABLE_BYTES = 256 << 20


def read_run(path: Path) -> Run:
    """Read a run file of the current format or of any earlier one."""
    return read_run_as(path, Run)


def read_run_as(path: Path, record_type: type[T]) -> T:
    """Read a run file into a record that has some or all of a run's fields, migrating an older format first."""
    return files.read(path, record_type, RUN_FORMAT, RUN_MIGRATIONS)


def write_run(path: Path, run: Run) -> None:
    """Write a run to a JSON file atomically, with its secrets masked."""
    files.write(path, files.encode(run) + b"\n")


def add_to_history(folder: Path, run: Run) -> None:
    """Add a run to a store for good."""
    _write_parts(folder, run, ".json")


def add_to_default_history(folder: Path, run: Run) -> None:
    """Add a run that nobody asked to store to a folder, and delete the oldest such runs that exceed their limit."""
    _write_parts(folder, run, _EXPENDABLE_SUFFIX)
    with suppress(FileNotFoundError):  # another run is deleting too
        files.remove_oldest(folder, _EXPENDABLE_SUFFIX, _MOST_EXPENDABLE_BYTES)


def _write_parts(folder: Path, run: Run, suffix: str) -> None:
    """Write a file for each of a run's GPU models. Files are named by time and content, so none is replaced."""
    started = re.sub("[-:]", "", run.started)
    for part in run.by_hardware():
        digest = hashlib.sha256(files.encode(part)).hexdigest()[:12]
        write_run(folder / f"{started}-{run.command}-{digest}{suffix}", part)

"""run.json, and the history of runs."""

import hashlib
import re
from pathlib import Path

from ..records.run import RUN_FORMAT, Run
from . import files
from .migration import run_from_format_1


def read_run(path: Path) -> Run:
    return files.read(path, Run, RUN_FORMAT, {1: run_from_format_1})


def write_run(path: Path, run: Run) -> None:
    files.write(path, files.encode(run) + b"\n")


def add_to_history(folder: Path, run: Run) -> None:
    """Store a file for each GPU model, named by time and content, so that no run replaces another."""
    for part in run.by_hardware():
        digest = hashlib.sha256(files.encode(part)).hexdigest()[:12]
        write_run(folder / f"{re.sub('[-:]', '', run.started)}-{run.command}-{digest}.json", part)

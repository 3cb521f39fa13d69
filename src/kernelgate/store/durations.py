"""How long each case took the last time, which is only a guide for the schedule."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from ..errors import KernelgateError
from . import files
from .history import readable

_FORMAT = 1
_TIMED_RUN = re.compile(r"\w+-(correctness|perf|gate)-\w+\.json")
_RUNS_READ = 10


class _Result(msgspec.Struct):
    id: str
    seconds: float = 0.0


class _Run(msgspec.Struct):
    results: list[_Result]


class _File(msgspec.Struct):
    format: int
    seconds: dict[str, float]


def load(path: Path) -> dict[str, float]:
    with suppress(KernelgateError):
        return files.read(path, _File, _FORMAT).seconds
    return {}


def in_store(store: Path) -> dict[str, float]:
    """Give each case's duration in the newest of a store's last runs that has it."""
    # Their names begin with the time.
    paths = [path for path in files.listing(store, "*.json") if _TIMED_RUN.fullmatch(path.name)][-_RUNS_READ:]
    return {it.id: it.seconds for _, run in readable(paths, _Run, []) for it in run.results if it.seconds}


def update(path: Path, seconds: dict[str, float]) -> None:
    with suppress(KernelgateError):
        files.write(path, files.encode(_File(_FORMAT, load(path) | seconds)), durable=False)

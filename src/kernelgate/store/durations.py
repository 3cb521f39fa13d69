"""Stores how long each case took the last time, which is only a guide for the schedule."""

from contextlib import suppress
from pathlib import Path

import msgspec

from ..errors import KernelgateError
from . import files

_FORMAT = 1


class _DurationsFile(msgspec.Struct):
    """The contents of durations.json."""

    format: int
    seconds: dict[str, float]


def load(path: Path) -> dict[str, float]:
    """Return the stored duration of each case in seconds, or an empty dict if the file cannot be read."""
    with suppress(KernelgateError):
        return files.read(path, _DurationsFile, _FORMAT).seconds
    return {}


def update(path: Path, seconds: dict[str, float]) -> None:
    """Merge new durations into the file. A failure to write is ignored, since the durations are only a guide."""
    with suppress(KernelgateError):
        files.write(path, files.encode(_DurationsFile(_FORMAT, load(path) | seconds)), durable=False)

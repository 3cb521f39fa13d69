"""How long each case took the last time, which is only a guide for the schedule."""

from contextlib import suppress
from pathlib import Path

import msgspec

from ..errors import KernelgateError
from . import files

_FORMAT = 1


class _File(msgspec.Struct):
    format: int
    seconds: dict[str, float]


def load(path: Path) -> dict[str, float]:
    with suppress(KernelgateError):
        return files.read(path, _File, _FORMAT).seconds
    return {}


def update(path: Path, seconds: dict[str, float]) -> None:
    with suppress(KernelgateError):
        files.write(path, files.encode(_File(_FORMAT, load(path) | seconds)), durable=False)

"""A run's results, a line each as they arrive, from which a run that was killed can be resumed."""

import fcntl
import os
from pathlib import Path

import msgspec

from ..errors import InfrastructureError, UsageError
from ..records.result import Result
from ..redaction import clean
from . import files

_FORMAT = 1


class Heading(msgspec.Struct, frozen=True):
    # What must be the same for the rest of the run to belong with its beginning.
    options: dict[str, str]
    code: dict[str, str]
    format: int = _FORMAT
    surroundings: dict[str, str] = {}


class Line(msgspec.Struct, frozen=True, omit_defaults=True):
    versions: dict[str, str]
    result: Result | None = None
    # The digests of files that the run itself has written. They replace those of the heading.
    written: dict[str, str] = {}


class Journal:
    def __init__(self, path: Path, heading: Heading, resume: bool) -> None:
        """Raises BlockingIOError if another run is writing it."""
        self._path = path
        self.earlier: list[Line] = []
        if resume and not path.exists():
            raise UsageError(f"--resume: {path.parent} holds no unfinished run")
        with files.writing(path):
            self._file = path.open("a+b", buffering=0)
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._file.truncate(self._read(heading) if resume else 0)
        if not resume:
            self.add(heading)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()

    def add(self, value: Heading | Line) -> None:
        data, end = files.encode(value) + b"\n", self._file.seek(0, os.SEEK_END)
        with files.writing(self._path):
            if self._file.write(data) < len(data):
                self._file.truncate(end)
                raise InfrastructureError(f"{self._path}: cannot be written: the disk is full")

    def _read(self, now: Heading) -> int:
        """Read the earlier results, and return the length of the whole lines. The last may have been cut short."""
        whole, _, _ = self._path.read_bytes().rpartition(b"\n")
        first, *rest = whole.split(b"\n")
        then = files.decode(first, Heading, _FORMAT, self._path)
        try:
            self.earlier = [msgspec.json.decode(line, type=Line) for line in rest]
        except msgspec.DecodeError as error:
            raise UsageError(f"{self._path}: is damaged ({error}); run without --resume") from None
        for line in self.earlier:
            then.code.update(line.written)
        _require_same(then, clean(now))
        return len(whole) + 1


def _require_same(then: Heading, now: Heading) -> None:
    for what, old, new in (
        ("options have", then.options, now.options),
        ("code has", then.code, now.code),
        ("environment has", then.surroundings, now.surroundings),
    ):
        if changed := sorted(name for name in old | new if old.get(name) != new.get(name)):
            raise UsageError(f"--resume: the {what} changed since the run began: {', '.join(changed[:5])}")

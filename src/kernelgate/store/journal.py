"""Writes a run's results to a journal, a line each as they arrive, so that a run that was killed can be resumed."""

import fcntl
import os
from pathlib import Path

import msgspec

from ..errors import InfrastructureError, UsageError
from ..records.adoption import FileRun
from ..records.result import Gap, Result
from ..redaction import redact_and_escape
from ..shortening import join_some
from . import files

_FORMAT = 1


class JournalHeader(msgspec.Struct, frozen=True):
    """The first line of a journal: what must be unchanged for the run to be resumed."""

    # The command's options, and digests of the project's files, each by name.
    options: dict[str, str]
    code: dict[str, str]
    format: int = _FORMAT
    # What the run depends on outside the project: environment variables and installed software.
    surroundings: dict[str, str] = {}


class JournalLine(msgspec.Struct, frozen=True, omit_defaults=True):
    """A line of a journal after the first."""

    # The versions of the software that produced the result.
    versions: dict[str, str]
    result: Result | None = None
    # The digests of files that the run itself has written. They replace those in the first line.
    written: dict[str, str] = {}
    # How a test file ended at a gate's head. The gate judges the file only later, and needs more than its result.
    file_run: FileRun | None = None
    # What the workers could not judge since the line before. A resumed run would not find it again.
    gaps: list[Gap] = []

    @property
    def hardware(self) -> str | None:
        """The hardware on which the line's case or test file ran, or None if the line has neither."""
        result = self.file_run.result if self.file_run else self.result
        return result.hardware if result else None


class Journal:
    """The open journal file of one run, which is locked against other runs."""

    def __init__(self, path: Path, heading: JournalHeader, resume: bool) -> None:
        """Open and lock the file. Start it anew with `heading`, or with `resume`, read its lines into `earlier`.

        Raise BlockingIOError if another run is writing the file.
        """
        self._path = path
        self.earlier: list[JournalLine] = []
        if resume and not path.exists():
            raise UsageError(f"--resume: {path.parent} holds no unfinished run")
        with files.reporting_write_errors(path):
            self._file = path.open("a+b", buffering=0)
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if resume:
            self._file.truncate(self._read_earlier_lines(heading))
        else:
            self._file.truncate(0)
            self.add(heading)

    def remove(self) -> None:
        """Delete the journal's file, and close it."""
        self._path.unlink(missing_ok=True)
        self._file.close()

    def add(self, value: JournalHeader | JournalLine) -> None:
        """Append a record as one line of JSON. If the disk is full, remove the partial line and raise an error."""
        data = files.encode(value) + b"\n"
        end = self._file.seek(0, os.SEEK_END)
        with files.reporting_write_errors(self._path):
            if self._file.write(data) < len(data):
                self._file.truncate(end)
                raise InfrastructureError(f"{self._path}: cannot be written: the disk is full")

    def _read_earlier_lines(self, current: JournalHeader) -> int:
        """Load the journal's lines into `earlier`, and check that nothing has changed since the run began.

        Return the length in bytes of the complete lines, since the last line may have been cut short.
        """
        whole, _, _ = self._path.read_bytes().rpartition(b"\n")
        first, *rest = whole.split(b"\n")
        original = files.decode(first, JournalHeader, _FORMAT, self._path)
        try:
            self.earlier = [msgspec.json.decode(line, type=JournalLine) for line in rest]
        except msgspec.DecodeError as error:
            raise UsageError(f"{self._path}: is damaged ({error}); run without --resume") from None
        for line in self.earlier:
            original.code.update(line.written)
        _require_unchanged(original, redact_and_escape(current))
        return len(whole) + 1


def _require_unchanged(original: JournalHeader, current: JournalHeader) -> None:
    """Raise UsageError if the options, code or environment of a resumed run differ from those that it began with."""
    for what, old, new in (
        ("options have", original.options, current.options),
        ("code has", original.code, current.code),
        ("environment has", original.surroundings, current.surroundings),
    ):
        changed = sorted(name for name in old | new if old.get(name) != new.get(name))
        if changed:
            raise UsageError(f"--resume: the {what} changed since the run began: {join_some(changed, 5)}")

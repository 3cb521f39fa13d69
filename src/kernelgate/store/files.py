"""Reads versioned JSON files, and writes any file atomically, in a folder or at an fsspec URL."""

import codecs
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import msgspec

from .. import redaction
from ..errors import InfrastructureError, StoreSilent, UsageError

T = TypeVar("T")
# By format number, the function that converts parsed JSON of that format to the next format.
Migrations = Mapping[int, Callable[[Any], Any]]
# The folders of a store that hold no runs.
COMPILED_FOLDER = "compiled-kernels"
CACHE_FOLDER = "cached-traces"
# With these protocols a write is atomic already, and a rename would be a copy.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
_ANSWER_SECONDS = 10
_PRUNING_SECONDS = 60
# In bytes a second.
_SLOWEST_UPLOAD = 100_000


class _Versioned(msgspec.Struct):
    """The one field that every stored JSON file has."""

    format: int


def locate(place: str) -> Path:
    """Convert a store's folder or fsspec URL to a `Path`, or to a `UPath` that serves as one."""
    if "://" not in place:
        return Path(place).absolute()
    from upath import UPath

    redaction.learn_credentials(place)
    try:
        path = UPath(place)
        _ = path.fs  # raises now if the file system is unknown or not installed
    except (ImportError, ValueError) as error:
        raise UsageError(f"the store {place} cannot be opened: {error}") from None
    return Path(path.path) if path.protocol in ("file", "local") else cast(Path, path)


def is_remote(path: Path) -> bool:
    """Return whether a path is an fsspec URL, and not a path on the local file system."""
    return hasattr(path, "protocol")


def call_with_time_limit(path: Path, operation: Callable[[], T], seconds: float = _ANSWER_SECONDS) -> T:
    """Return the result of an operation on `path`. Raise StoreSilent if that is remote, and takes over `seconds`.

    Each remote file system has its own timeouts and retries, which add up to minutes. So the operation runs in a
    thread, which is then left behind. An executor's thread would keep the process from ending.
    """
    if not is_remote(path):
        return operation()
    outcome: Future[T] = Future()

    def run_operation() -> None:
        """Carry the operation out, and pass on its result or its exception."""
        try:
            outcome.set_result(operation())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run_operation, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise StoreSilent(f"{path}: the store did not answer within {seconds:g} s")
    return outcome.result()


def require_answer(store: Path) -> None:
    """Raise StoreSilent unless a store answers a small request within seconds. A refusal is an answer too."""

    def ask() -> None:
        """Ask whether the store has a file that no store has."""
        with suppress(Exception):
            (store / "is-it-answering").exists()

    call_with_time_limit(store, ask)


def find_stored_files(folder: Path, pattern: str) -> list[Path]:
    """Return the sorted paths below a store whose names match a pattern, which are none if it does not exist yet.

    The folders of compiled kernels and of traces are not searched.
    """
    require_answer(folder)
    try:
        # Not `glob`, for which some file systems list all that lies below, and hide that a bucket does not exist.
        entries = [entry for entry in folder.iterdir() if entry.name not in (COMPILED_FOLDER, CACHE_FOLDER)]
        found = []
        for entry in entries:
            if entry.match(pattern):
                found.append(entry)
            elif entry.is_dir():
                found.extend(entry.rglob(pattern))
        return sorted(found, key=str)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except Exception as error:  # each remote file system has errors of its own
        raise InfrastructureError(f"{folder}: cannot be listed: {_describe_error(error)}") from None


def remove_oldest(folder: Path, suffix: str, most_bytes: int) -> None:
    """Delete the oldest of a folder's files whose names end in `suffix`, until the rest take at most `most_bytes`."""
    stats = [(entry.stat(), entry) for entry in folder.iterdir() if entry.name.endswith(suffix)]
    kept_bytes = 0
    for stat, entry in sorted(stats, key=lambda pair: pair[0].st_mtime, reverse=True):
        is_newest = not kept_bytes
        kept_bytes += stat.st_size
        if kept_bytes > most_bytes and not is_newest:
            entry.unlink(missing_ok=True)


def try_to_remove_oldest(folder: Path, suffix: str, most_bytes: int) -> None:
    """Do as `remove_oldest` does in a folder that other runs share, and give up on an error or after a minute."""
    with suppress(Exception):  # another run may be deleting too, and a job need not have the right to
        call_with_time_limit(folder, lambda: remove_oldest(folder, suffix, most_bytes), _PRUNING_SECONDS)


def read(path: Path, record_type: type[T], newest_format: int, migrations: Migrations | None = None) -> T:
    """Read a versioned JSON file into a record, migrating an older format and masking secrets.

    Raise UsageError if the file cannot be read, is damaged, or is newer than `newest_format`.
    """
    try:
        data = path.read_bytes()
    except Exception as error:
        raise UsageError(f"{path}: cannot be read: {_describe_error(error)}") from None
    return decode(data, record_type, newest_format, path, migrations)


def decode(
    data: bytes, record_type: type[T], newest_format: int, path: Path, migrations: Migrations | None = None
) -> T:
    """Decode the bytes of a versioned JSON file into a record, migrating an older format and masking secrets.

    Raise UsageError, naming `path`, if the data is damaged or newer than `newest_format`.
    """
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        version = msgspec.json.decode(data, type=_Versioned).format
        if not 1 <= version <= newest_format:
            raise UsageError(
                f"{path}: has format {version}, and this kernelgate reads up to {newest_format}; upgrade it"
            )
        if migrations and version < newest_format:
            data = _migrate(data, [migrations[step] for step in range(version, newest_format)])
        value = msgspec.json.decode(data, type=record_type)
        # The file's writer may not have known all that this process knows to be secret.
        return redaction.redact_and_escape(value) if redaction.may_hold_secret(data) else value
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: is damaged ({error}); restore it from version control, or delete it") from None


def _migrate(data: bytes, steps: list[Callable[[Any], Any]]) -> bytes:
    """Apply migration steps to encoded JSON, in order. Raise DecodeError if the document lacks what a step expects."""
    document = msgspec.json.decode(data)
    try:
        for step in steps:
            document = step(document)
    except (KeyError, TypeError, AttributeError) as error:
        raise msgspec.DecodeError(f"{type(error).__name__}: {error}") from None
    return msgspec.json.encode(document)


def encode(value: object, order: Literal["deterministic"] | None = None) -> bytes:
    """Encode a record as JSON that is valid UTF-8 and holds no secret."""
    with suppress(UnicodeEncodeError):
        data = msgspec.json.encode(value, order=order)
        if not redaction.may_hold_secret(data):
            return data
    return msgspec.json.encode(redaction.redact_and_escape(value), order=order)


def write(path: Path, data: bytes, durable: bool = True) -> None:
    """Write a file atomically. `durable` waits for the disk, which is slow for a thousand files."""
    protocol = getattr(path, "protocol", "")
    with reporting_write_errors(path):
        if protocol in _OBJECT_STORES:
            call_with_time_limit(path, lambda: path.write_bytes(data), _ANSWER_SECONDS + len(data) / _SLOWEST_UPLOAD)
            return
        temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.write(data)
                file.flush()
                if durable and not protocol:
                    os.fsync(file.fileno())
            temporary.rename(path)
        except BaseException:
            with suppress(Exception):
                temporary.unlink()
            raise


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Turn any exception in the block into an InfrastructureError that says that `path` cannot be written."""
    try:
        yield
    except InfrastructureError:
        raise
    except Exception as error:
        raise InfrastructureError(f"{path}: cannot be written: {_describe_error(error)}") from None


def _describe_error(error: Exception) -> str:
    """Return the operating system's text for an error, or else the exception's type and message."""
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"

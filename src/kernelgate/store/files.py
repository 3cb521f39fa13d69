"""Reading versioned files, and writing any file whole or not at all, in a folder or at an fsspec URL."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import msgspec

from .. import redaction
from ..errors import InfrastructureError, UsageError

T = TypeVar("T")
# By a format's number, what turns a document of that format into one of the next.
Migrations = Mapping[int, Callable[[Any], Any]]
# The folder of a store that holds compiled kernels, and no runs.
COMPILED = "compiled-kernels"
# An object appears there whole or not at all, and renaming it would be a copy.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")


class _Versioned(msgspec.Struct):
    format: int


def locate(place: str) -> Path:
    """Turn a folder or a URL into a `Path`, or an object that serves as one."""
    if "://" not in place:
        return Path(place).absolute()
    from upath import UPath

    redaction.learn_credentials(place)
    try:
        path = UPath(place)
        _ = path.fs
    except (ImportError, ValueError) as error:
        raise UsageError(f"the store {place} cannot be opened: {error}") from None
    return Path(path.path) if path.protocol in ("file", "local") else cast(Path, path)


def is_remote(path: Path) -> bool:
    return hasattr(path, "protocol")


def listing(folder: Path, pattern: str) -> list[Path]:
    """List the files below a store whose names match. Its many compiled kernels are not looked through."""
    try:
        entries = [entry for entry in folder.glob("*") if entry.name != COMPILED]
        below = [
            path for entry in entries if not entry.match(pattern) and entry.is_dir() for path in entry.rglob(pattern)
        ]
        return sorted([*(entry for entry in entries if entry.match(pattern)), *below], key=str)
    except Exception as error:  # each remote file system has errors of its own
        raise InfrastructureError(f"{folder}: cannot be listed: {_cause(error)}") from None


def read(path: Path, kind: type[T], newest_format: int, migrations: Migrations | None = None) -> T:
    try:
        data = path.read_bytes()
    except Exception as error:
        raise UsageError(f"{path}: cannot be read: {_cause(error)}") from None
    return decode(data, kind, newest_format, path, migrations)


def decode(data: bytes, kind: type[T], newest_format: int, path: Path, migrations: Migrations | None = None) -> T:
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        version = msgspec.json.decode(data, type=_Versioned).format
        if 1 <= version <= newest_format:
            if migrations and version < newest_format:
                data = _migrated(data, [migrations[step] for step in range(version, newest_format)])
            value = msgspec.json.decode(data, type=kind)
            # Its writer may not have known all that this process knows to be secret.
            return redaction.clean(value) if redaction.may_hold_secret(data) else value
        problem = f"has format {version}, and this kernelgate reads up to {newest_format}; upgrade it"
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        problem = f"is damaged ({error}); restore it from version control, or delete it"
    raise UsageError(f"{path}: {problem}")


def _migrated(data: bytes, steps: list[Callable[[Any], Any]]) -> bytes:
    document = msgspec.json.decode(data)
    try:
        for step in steps:
            document = step(document)
    except (KeyError, TypeError, AttributeError) as error:
        raise msgspec.DecodeError(f"{type(error).__name__}: {error}") from None
    return msgspec.json.encode(document)


def encode(value: object, order: Literal["deterministic"] | None = None) -> bytes:
    """Turn a record into JSON that is valid UTF-8 and holds no secret."""
    with suppress(UnicodeEncodeError):
        data = msgspec.json.encode(value, order=order)
        if not redaction.may_hold_secret(data):
            return data
    return msgspec.json.encode(redaction.clean(value), order=order)


def write(path: Path, data: bytes, durable: bool = True) -> None:
    """Write a file whole or not at all. `durable` waits for the disk, which is slow for a thousand files."""
    protocol = getattr(path, "protocol", "")
    with writing(path):
        if protocol in _OBJECT_STORES:
            path.write_bytes(data)
            return
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                if durable and not protocol:
                    os.fsync(file.fileno())
            draft.rename(path)
        except BaseException:
            with suppress(Exception):
                draft.unlink()
            raise


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except InfrastructureError:
        raise
    except Exception as error:
        raise InfrastructureError(f"{path}: cannot be written: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"

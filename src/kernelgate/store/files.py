"""Reading versioned files, and writing any file whole or not at all."""

import os
import secrets
from pathlib import Path
from typing import TypeVar

import msgspec

from ..errors import InfrastructureError, UsageError

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


def read(path: Path, kind: type[T], newest_format: int) -> T:
    try:
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        version = msgspec.json.decode(data, type=_Versioned).format
        if not 1 <= version <= newest_format:
            raise UsageError(
                f"{path}: has format {version}, and this kernelgate reads up to {newest_format}; upgrade it"
            )
        return msgspec.json.decode(data, type=kind)
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: is damaged ({error}); restore it from version control, or delete it") from None


def write(path: Path, data: bytes, durable: bool = True) -> None:
    """`durable` waits for the disk, which a thousand files that can be made again should not."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InfrastructureError(f"{path}: cannot be written: {error.strerror}") from None

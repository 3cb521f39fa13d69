"""Keeps what a run has learnt about a project's code, on this machine and in the store, for later runs to reuse."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from ..errors import KernelgateError, StoreSilent
from . import files

T = TypeVar("T")

_SUFFIX = ".json.gz"
_MOST_BYTES = 256 << 20


class Cache:
    """Versioned records by name. One that cannot be read or written is no error, since it can be worked out again."""

    def __init__(self, state_folder: Path, store: Path | None) -> None:
        """Keep records in a project's state folder, and also in `store` unless that is None."""
        self._folders = [place / files.CACHE_FOLDER for place in (state_folder, store) if place]
        self._written: set[Path] = set()
        self._refused: set[Path] = set()
        # Set once the store has not answered. It is not asked again.
        self.silence: StoreSilent | None = None

    def read_copies(self, name: str, record_type: type[T], newest_format: int) -> Iterator[T]:
        """Yield this machine's copy of a record and then the store's. The store is asked only when its turn comes."""
        for folder in self._list_answering_folders():
            path = folder / f"{name}{_SUFFIX}"
            try:
                data = gzip.decompress(files.call_with_time_limit(path, path.read_bytes))
                record = files.decode(data, record_type, newest_format, path)
            except StoreSilent as error:
                self.silence = error
            except Exception:  # each remote file system has errors of its own
                continue
            else:
                yield record

    def write(self, name: str, record: object) -> None:
        """Write a record on this machine and to the store, in place of any of that name."""
        data = gzip.compress(files.encode(record), compresslevel=1)
        for folder in self._list_answering_folders():
            if folder in self._refused:
                continue
            try:
                files.write(folder / f"{name}{_SUFFIX}", data, durable=False)
                self._written.add(folder)
            except StoreSilent as error:
                self.silence = error
            except KernelgateError:
                self._refused.add(folder)

    def remove_oldest(self) -> None:
        """Delete the oldest records wherever this run has added some, until the rest are within their limit."""
        for folder in self._written.intersection(self._list_answering_folders()):
            files.try_to_remove_oldest(folder, _SUFFIX, _MOST_BYTES)

    def _list_answering_folders(self) -> list[Path]:
        """Return this machine's folder, and the store's unless that has been silent."""
        return self._folders[:1] if self.silence else self._folders

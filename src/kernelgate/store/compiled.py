"""Keeps compiled kernels in the store, so that nodes and CI runs need not compile the same kernel again."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ..errors import StoreSilent
from . import files

_FORMAT = b"kernelgate compiled kernel, format 1"
_MOST_BYTES = 2 << 30


def fetch_kernel(store: str, key: str) -> dict[str, bytes]:
    """Return the files of the compiled kernel with this cache key, by name.

    Return none if its archive is absent or damaged, so that the kernel is compiled again. Raise StoreSilent if the
    store does not answer.
    """
    try:
        path = _archive_path(store, key)
        with zipfile.ZipFile(io.BytesIO(files.call_with_time_limit(path, path.read_bytes))) as archive:
            if archive.comment != _FORMAT:
                return {}
            return {Path(member).name: archive.read(member) for member in archive.namelist()}
    except StoreSilent:
        raise
    except Exception:  # each remote file system has errors of its own
        return {}


def save_kernel(store: str, key: str, contents: Mapping[str, bytes]) -> None:
    """Save a compiled kernel's files in the store, as one zip archive under its cache key."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.comment = _FORMAT
        for name, data in contents.items():
            archive.writestr(name, data)
    files.write(_archive_path(store, key), buffer.getvalue(), durable=False)


def remove_oldest_kernels(store: Path) -> None:
    """Delete the compiled kernels that were stored first, until the rest are within their limit."""
    files.try_to_remove_oldest(store / files.COMPILED_FOLDER, ".zip", _MOST_BYTES)


def _archive_path(store: str, key: str) -> Path:
    """Return the path in the store of the zip archive for the compiled kernel with this cache key."""
    return files.locate(store) / files.COMPILED_FOLDER / f"{key}.zip"

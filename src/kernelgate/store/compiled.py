"""Keeps compiled kernels in the store, so that nodes and CI runs need not compile the same kernel again."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

from . import files

_FORMAT = b"kernelgate compiled kernel, format 1"


def fetch_kernel(store: str, key: str) -> dict[str, bytes]:
    """Return the files of the compiled kernel with this cache key, by name.

    Return none if its archive is absent or damaged, so that the kernel is compiled again.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(_archive_path(store, key).read_bytes())) as archive:
            if archive.comment != _FORMAT:
                return {}
            return {Path(member).name: archive.read(member) for member in archive.namelist()}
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


def _archive_path(store: str, key: str) -> Path:
    """Return the path in the store of the zip archive for the compiled kernel with this cache key."""
    return files.locate(store) / files.COMPILED_FOLDER / f"{key}.zip"

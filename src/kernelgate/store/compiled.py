"""Compiled kernels in the store, by which nodes and CI runs spare one another the compiling."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

from . import files

_FORMAT = b"kernelgate compiled kernel, format 1"


def fetch(store: str, key: str) -> dict[str, bytes]:
    """Give a kernel's files by their names. One that is absent or damaged has none, and is compiled again."""
    try:
        with zipfile.ZipFile(io.BytesIO(_path(store, key).read_bytes())) as archive:
            return {Path(it).name: archive.read(it) for it in archive.namelist() if archive.comment == _FORMAT}
    except Exception:  # each remote file system has errors of its own
        return {}


def keep(store: str, key: str, contents: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.comment = _FORMAT
        for name, data in contents.items():
            archive.writestr(name, data)
    files.write(_path(store, key), buffer.getvalue(), durable=False)


def _path(store: str, key: str) -> Path:
    return files.locate(store) / files.COMPILED / f"{key}.zip"

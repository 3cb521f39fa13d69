"""What travels to a cluster's nodes: kernelgate itself, and the files of each tree."""

import importlib.util
import io
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from ...errors import UsageError
from ...records.tree import Tree
from ..process.spawning import PLATFORM

_MOST_BYTES = 512 << 20


@dataclass(frozen=True)
class Bundle:
    archives: dict[str, bytes] = field(default_factory=dict)
    # For each tree's root here, its place among the unpacked archives.
    places: dict[str, str] = field(default_factory=dict)


def pack(files_by_tree: Mapping[Tree, Sequence[Path]]) -> Bundle:
    bundle = Bundle({"platform": _zipped(platform_files())})
    for index, (tree, files) in enumerate(files_by_tree.items()):
        root = tree.root
        top = Path(os.path.commonpath([Path(root, tree.sources.top).resolve(), *files]))  # both may lie above the root
        bundle.archives[f"tree{index}"] = _zipped({str(path.relative_to(top)): path for path in files})
        bundle.places[root] = str(f"tree{index}" / Path(root).relative_to(top))
    return bundle


def platform_files() -> dict[str, Path]:
    """List kernelgate's files by their installed names. In a checkout, the bundled operators lie apart."""
    folders = {"kernelgate": PLATFORM}
    for name in ("kernels", "refs"):
        if (spec := importlib.util.find_spec(f"kernelgate.{name}")) and spec.origin:
            folders[f"kernelgate/{name}"] = Path(spec.origin).parent
    return {
        f"{name}/{path.relative_to(folder)}": path
        for name, folder in folders.items()
        for path in sorted(folder.rglob("*.py"))
    }


def _zipped(files: Mapping[str, Path]) -> bytes:
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if sum(sizes.values()) > _MOST_BYTES:
        largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise UsageError(
            f"the project has {sum(sizes.values()) >> 20} MiB to send to the cluster, and the limit is "
            f"{_MOST_BYTES >> 20} MiB; have git ignore what the nodes do not need. The largest files: {largest}"
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, path in files.items():
            archive.write(path, quote(os.fsencode(name)))  # a name in a ZIP file must be UTF-8
    return buffer.getvalue()

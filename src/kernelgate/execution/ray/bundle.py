"""Packs what is sent to a cluster's nodes: kernelgate itself, and the files of each tree."""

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
from ..process.spawning import KERNELGATE_DIR

_MAX_BYTES = 512 << 20


@dataclass(frozen=True)
class Bundle:
    """The files that are sent to each node. It is empty for an embedded Ray."""

    # ZIP archives, each by the name of the folder that it is unpacked into.
    archives: dict[str, bytes] = field(default_factory=dict)
    # For each tree's root on this machine, its path among the unpacked archives.
    tree_folders: dict[str, str] = field(default_factory=dict)
    # The work tree's files that stay on this machine because git does not track them.
    withheld: frozenset[Path] = frozenset()


def pack(files_by_tree: Mapping[Tree, Sequence[Path]], withheld: Sequence[Path]) -> Bundle:
    """Return ZIP archives for a cluster's nodes: one of kernelgate's source, and one of each copy of the project.

    `files_by_tree` lists the files to include for each copy, and `withheld` those that were left out.
    """
    bundle = Bundle({"platform": _zip_files(list_kernelgate_files())}, withheld=frozenset(withheld))
    for index, (tree, files) in enumerate(files_by_tree.items()):
        name = f"tree{index}"
        # The top of the sources, and any of the files, may lie above the tree's root.
        top = Path(os.path.commonpath([Path(tree.root, tree.sources.top).resolve(), *files]))
        bundle.archives[name] = _zip_files({str(path.relative_to(top)): path for path in files})
        bundle.tree_folders[tree.root] = str(name / Path(tree.root).relative_to(top))
    return bundle


def list_kernelgate_files() -> dict[str, Path]:
    """Return kernelgate's own Python files, each by the path that it has in an installed package."""
    folders = {"kernelgate": KERNELGATE_DIR}
    for name in ("kernels", "refs"):  # in a checkout, the bundled operators lie outside the package's folder
        spec = importlib.util.find_spec(f"kernelgate.{name}")
        if spec and spec.origin:
            folders[f"kernelgate/{name}"] = Path(spec.origin).parent
    files = {}
    for name, folder in folders.items():
        for path in sorted(folder.rglob("*.py")):
            files[f"{name}/{path.relative_to(folder)}"] = path
    return files


def _zip_files(files: Mapping[str, Path]) -> bytes:
    """Return a ZIP archive that holds each file under its name. Raise UsageError if they are too large to send."""
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if sum(sizes.values()) > _MAX_BYTES:
        largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise UsageError(
            f"the project has {sum(sizes.values()) >> 20} MiB to send to the cluster, and the limit is "
            f"{_MAX_BYTES >> 20} MiB; have git ignore what the nodes do not need. The largest files: {largest}"
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, path in files.items():
            archive.write(path, quote(os.fsencode(name)))  # a name in a ZIP file must be UTF-8
    return buffer.getvalue()

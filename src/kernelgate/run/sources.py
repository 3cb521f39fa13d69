"""The files that a project's cases may need: what goes to a cluster, and what a resumed run must find unchanged."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import git
from ..errors import UsageError
from ..execution.ray.bundle import platform_files
from ..records.tree import Tree

_NEVER = re.compile(
    r"\.(git|kernelgate|nox|tox|benchmarks|hypothesis|\w+_cache)|__pycache__|node_modules"
    # Where secrets are commonly kept.
    r"|\.env(rc|\..*)?|.*\.(env|pem|key|p12|pfx|keystore|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519).*"
    r"|\.(aws|azure|ssh|gnupg|kube|docker|netrc|npmrc|pypirc|git-credentials)|\.?(credentials|secrets?)(\.(?!py$).*)?",
    re.IGNORECASE,
)
# A folder that holds one of these is an environment, or a run's output.
_MARKERS = ("pyvenv.cfg", "conda-meta", "journal.jsonl", "run.json")
_LARGEST_HASHED = 1 << 20


def source_files(tree: Tree, also: Sequence[str] = (), without: Sequence[Path] = ()) -> list[Path]:
    """List all that git does not ignore and what `also` matches, but no secret and no link to outside."""
    root = Path(tree.root)
    folders = {root, *(folder for entry in tree.pythonpath if root not in (folder := (root / entry).resolve()).parents)}
    found: set[Path] = set()
    for folder in folders:
        # A base revision is written out whole, wherever it lies.
        found.update(_walk(folder, None if tree.stands_in_for else git.files_not_ignored(folder)))
    for pattern in also:
        for match in root.glob(pattern):
            if not any(map(_NEVER.fullmatch, match.relative_to(root).parts)):
                found.update(_walk(match, None) if match.is_dir() else [match])
    return sorted(
        path
        for path in found
        if path.is_file()
        and not any(path.is_relative_to(each) for each in without if not root.is_relative_to(each))
        and (not path.is_symlink() or path.resolve() in found)
    )


def require_matches(root: Path, patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(root.glob(pattern)):
            raise UsageError(f"ship: nothing in {root} matches {pattern!r}; build it first")


def digests(root: Path, files: Sequence[Path]) -> dict[str, str]:
    def digest(path: Path) -> str:
        status = path.stat()
        if status.st_size > _LARGEST_HASHED or not os.access(path, os.R_OK):
            return f"{status.st_size} {status.st_mtime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]

    platform = hashlib.sha256("".join(map(digest, platform_files().values())).encode()).hexdigest()[:16]
    names = (os.fsencode(os.path.relpath(path, root)).decode(errors="replace") for path in files)
    return {"kernelgate itself": platform} | dict(zip(names, map(digest, files), strict=True))


def _walk(folder: Path, listed: set[Path] | None) -> Iterator[Path]:
    """Yield the `listed` files below a folder, or with None every file, except those that never travel."""
    ancestors = None if listed is None else {parent for path in listed for parent in path.parents}
    for here, folders, names in os.walk(folder):
        if Path(here) != folder and any(marker in names or marker in folders for marker in _MARKERS):
            folders.clear()
            continue
        folders[:] = [
            name
            for name in folders
            if not _NEVER.fullmatch(name) and (ancestors is None or Path(here, name) in ancestors)
        ]
        paths = (Path(here, name) for name in names if not _NEVER.fullmatch(name))
        yield from (path for path in paths if listed is None or path in listed)

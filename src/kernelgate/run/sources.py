"""The files that a project's cases may need: what goes to a cluster, and what a resumed run must find unchanged."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .. import git
from ..errors import UsageError
from ..execution.ray.bundle import platform_files
from ..records.tree import Tree
from ..redaction import escape
from .outputs import is_run_output

_NEVER = re.compile(
    r"\.(git|kernelgate|nox|tox|benchmarks|hypothesis|\w+_cache)|__pycache__|node_modules"
    # Where secrets are commonly kept.
    r"|\.env(rc|\..*)?|.*\.(env|pem|key|p12|pfx|keystore|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519).*"
    r"|\.(aws|azure|ssh|gnupg|kube|docker|netrc|npmrc|pypirc|git-credentials)|\.?(credentials|secrets?)(\.(?!py$).*)?",
    re.IGNORECASE,
)
# A folder that holds one of these is an environment.
_MARKERS = ("pyvenv.cfg", "conda-meta")
# Modules, libraries and kernels, and the sources from which they are compiled on first use.
LOADABLE = re.compile(r".*\.(py|so(\.\d+)*|cubin|fatbin|ptx|hsaco|cu|cuh|hip|c|cc|cpp|h|hpp)")
# Where jobs send their console. It is written while they run.
_LOG = re.compile(r".*\.log|nohup\.out|slurm-.*\.(out|err)")
# They name folders that runs fill with code, and that CI often keeps in the work tree.
_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME", "TMPDIR")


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
    """Digest these files, the ignored ones that cases may load, and kernelgate.

    Only names within the project and contents count, so two checkouts of one commit agree.
    """
    paths = {*files, *unlisted_inputs(root, files)}
    found = {
        escape(os.path.relpath(path, root)): file_digest(path)
        for path in sorted(paths)
        if not _LOG.fullmatch(path.name) and not is_our_console(path)
    }
    platform = "".join(map(file_digest, platform_files().values()))
    return {"kernelgate itself": hashlib.sha256(platform.encode()).hexdigest()[:16]} | found


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return "unreadable"


def is_our_console(path: Path) -> bool:
    """Whether this process's output is redirected to the file."""
    with suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(stream.fileno())) for stream in (sys.stdout, sys.stderr))
    return False


def unlisted_inputs(root: Path, files: Sequence[Path]) -> Iterator[Path]:
    """List what cases may load although git ignores it: code anywhere, and any file in a package of these files."""
    packages = {path.parent for path in files if path.suffix == ".py"} - {root, *root.parents}
    listed = set(files)
    caches = [Path(os.environ[name]).resolve() for name in _CACHE_VARIABLES if os.environ.get(name)]
    skipped = {cache for cache in caches if not root.is_relative_to(cache)}
    for top in {root, *(package for package in packages if not package.is_relative_to(root))}:
        for path in _walk(top, None, lambda folder: folder.name.startswith(".") or folder in skipped):
            is_in_a_package = not path.name.startswith(".") and not packages.isdisjoint(path.parents)
            if (is_in_a_package or LOADABLE.fullmatch(path.name)) and path not in listed and path.is_file():
                yield path


def _walk(top: Path, listed: set[Path] | None, skips: Callable[[Path], bool] = lambda folder: False) -> Iterator[Path]:
    """Yield the `listed` files below a folder, or with None every file, except those that never travel."""
    ancestors = None if listed is None else {parent for path in listed for parent in path.parents}
    for here, folders, names in os.walk(top):
        if Path(here) != top and any(marker in names or marker in folders for marker in _MARKERS):
            folders.clear()
            continue
        outputs = [name for name in names if is_run_output(Path(here, name))]
        if outputs:
            outputs.append("dumps")
        folders[:] = [
            name
            for name in folders
            if not (_NEVER.fullmatch(name) or name in outputs or skips(Path(here, name)))
            and (ancestors is None or Path(here, name) in ancestors)
        ]
        paths = (Path(here, name) for name in names if not _NEVER.fullmatch(name) and name not in outputs)
        yield from (path for path in paths if listed is None or path in listed)

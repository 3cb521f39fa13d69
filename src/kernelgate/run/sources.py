"""Lists and digests the files that a project's cases may need, which go to a cluster and must not change mid-run."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .. import git
from ..errors import UsageError
from ..execution.ray.bundle import list_kernelgate_files
from ..records.tree import Tree
from ..redaction import escape_surrogates
from .outputs import is_run_output

# The names of files and folders that are never listed, and so never leave this machine.
_EXCLUDED_NAME = re.compile(
    r"\.(git|kernelgate|nox|tox|benchmarks|hypothesis|\w+_cache)|__pycache__|node_modules"
    # Where secrets are commonly kept.
    r"|\.env(rc|\..*)?|.*\.(env|pem|key|p12|pfx|keystore|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519).*"
    r"|\.(aws|azure|ssh|gnupg|kube|docker|netrc|npmrc|pypirc|git-credentials)|\.?(credentials|secrets?)(\.(?!py$).*)?",
    re.IGNORECASE,
)
# A folder that holds one of these is a Python environment.
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# Modules, libraries and kernels, and the sources from which they are compiled on first use.
LOADABLE = re.compile(r".*\.(py|so(\.\d+)*|cubin|fatbin|ptx|hsaco|cu|cuh|hip|c|cc|cpp|h|hpp)")
SOURCE_CODE = re.compile(r".*\.(py|pyi|pyx|pxd|ptx|cu|cuh|hip|c|cc|cpp|cxx|h|hh|hpp|inl)")
# The files to which jobs send their console output, which change while they run.
_LOG_FILE = re.compile(r".*\.log|nohup\.out|slurm-.*\.(out|err)")
# These variables name folders that runs fill with code, and that CI often keeps in the work tree.
_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME", "TMPDIR")


def source_files(tree: Tree, also: Sequence[str] = (), without: Sequence[Path] = ()) -> list[Path]:
    """Return the sorted paths of the source files in `tree`, a copy of the project.

    Those are the files that git does not ignore or that the globs `also` match, except those under the paths `without`.
    Folders of its import path outside its root count too. Secrets, and links that lead elsewhere, are left out.
    """
    root = Path(tree.root)
    found: set[Path] = set()
    for folder in _list_top_folders(tree):
        # A base revision is written out whole, wherever it lies.
        tracked = None if tree.work_tree_root else git.files_not_ignored(folder)
        found.update(_walk_files(folder, tracked))
    for pattern in also:
        found.update(_expand_ship_pattern(root, pattern))
    # An output folder that holds the whole project must not hide it.
    excluded = [path for path in without if not root.is_relative_to(path)]
    files = []
    for path in found:
        if not path.is_file() or any(map(path.is_relative_to, excluded)):
            continue
        if not path.is_symlink() or path.resolve() in found:
            files.append(path)
    return sorted(files)


def split_for_sending(tree: Tree, ship: Sequence[str], files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Split the work tree's source `files` into those that may leave this machine, and the rest.

    The first are what git tracks, untracked source code, and what the globs `ship` match. No list of names could tell
    every secret among the other files.
    """
    root = Path(tree.root)
    allowed: set[Path] = set()
    for folder in _list_top_folders(tree):
        allowed |= git.tracked_files(folder)
    for pattern in ship:
        allowed.update(_expand_ship_pattern(root, pattern))
    allowed.update(path for path in files if SOURCE_CODE.fullmatch(path.name))
    # A link is sent as the file that it leads to.
    sent = [path for path in files if path in allowed and (not path.is_symlink() or path.resolve() in allowed)]
    return sent, sorted(set(files) - set(sent))


def _list_top_folders(tree: Tree) -> set[Path]:
    """Return a tree's root, and those folders of its import path that lie outside it."""
    root = Path(tree.root)
    import_folders = [(root / entry).resolve() for entry in tree.pythonpath]
    return {root, *(folder for folder in import_folders if root not in folder.parents)}


def _expand_ship_pattern(root: Path, pattern: str) -> Iterator[Path]:
    """Yield the files that a glob under `root` matches, and those in the folders that it matches, but no secret."""
    for match in root.glob(pattern):
        if any(map(_EXCLUDED_NAME.fullmatch, match.relative_to(root).parts)):
            continue
        if match.is_dir():
            yield from _walk_files(match, None)
        else:
            yield match


def require_ship_patterns_match(root: Path, patterns: Sequence[str]) -> None:
    """Raise UsageError if one of the manifest's `ship` globs matches nothing under `root`."""
    for pattern in patterns:
        if not any(root.glob(pattern)):
            raise UsageError(f"ship: nothing in {root} matches {pattern!r}; build it first")


def digest_project_files(root: Path, files: Sequence[Path]) -> dict[str, str]:
    """Return a digest, by relative path, of each of `files`, of ignored files that cases may load, and of kernelgate.

    Logs are left out. Only names within the project and contents count, so two checkouts of one commit agree.
    """
    return digest_files(root, {*files, *find_ignored_inputs(root, files)})


def digest_files(root: Path, paths: Iterable[Path]) -> dict[str, str]:
    """Return a digest of kernelgate, and of each of these files but logs, by its path from `root`."""
    found = {
        escape_surrogates(os.path.relpath(path, root)): file_digest(path)
        for path in sorted(paths)
        if not _LOG_FILE.fullmatch(path.name) and not is_redirected_output(path)
    }
    platform = "".join(map(file_digest, list_kernelgate_files().values()))
    return {"kernelgate itself": hashlib.sha256(platform.encode()).hexdigest()[:16]} | found


def file_digest(path: Path) -> str:
    """Return a short SHA-256 digest of a file's contents, or "unreadable"."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return "unreadable"


def is_redirected_output(path: Path) -> bool:
    """Return whether this process's standard output or error is redirected to the file at `path`."""
    with suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(stream.fileno())) for stream in (sys.stdout, sys.stderr))
    return False


def find_ignored_inputs(root: Path, files: Sequence[Path]) -> Iterator[Path]:
    """Yield the files that the project at `root` may load at run time, but that its list of source `files` lacks.

    They are usually missing because git ignores them. They are code and libraries anywhere in the project, and any file
    under a subfolder that holds one of the Python `files`.
    """
    packages = {path.parent for path in files if path.suffix == ".py"} - {root, *root.parents}
    listed = set(files)
    caches = [Path(os.environ[name]).resolve() for name in _CACHE_VARIABLES if os.environ.get(name)]
    skipped = {cache for cache in caches if not root.is_relative_to(cache)}
    for top in {root, *(package for package in packages if not package.is_relative_to(root))}:
        for path in _walk_files(top, None, lambda folder: folder.name.startswith(".") or folder in skipped):
            is_in_a_package = not path.name.startswith(".") and not packages.isdisjoint(path.parents)
            if (is_in_a_package or LOADABLE.fullmatch(path.name)) and path not in listed and path.is_file():
                yield path


def _walk_files(
    top: Path, wanted: set[Path] | None, is_skipped: Callable[[Path], bool] = lambda folder: False
) -> Iterator[Path]:
    """Yield the files below `top` that are in `wanted`, or all of them if that is None.

    Secrets, caches, Python environments, the outputs of runs, and folders for which `is_skipped` holds are left out.
    """
    wanted_folders = None
    if wanted is not None:
        wanted_folders = {parent for path in wanted for parent in path.parents}
    for here, folder_names, file_names in os.walk(top):
        folder = Path(here)
        is_environment = any(marker in file_names or marker in folder_names for marker in _ENVIRONMENT_MARKERS)
        if is_environment and folder != top:
            folder_names.clear()
            continue
        outputs = [name for name in file_names if is_run_output(folder / name)]
        if outputs:
            outputs.append("dumps")
        entered = []
        for name in folder_names:
            if _EXCLUDED_NAME.fullmatch(name) or name in outputs or is_skipped(folder / name):
                continue
            if wanted_folders is None or folder / name in wanted_folders:
                entered.append(name)
        folder_names[:] = entered  # os.walk descends only into these
        for name in file_names:
            if _EXCLUDED_NAME.fullmatch(name) or name in outputs:
                continue
            path = folder / name
            if wanted is None or path in wanted:
                yield path

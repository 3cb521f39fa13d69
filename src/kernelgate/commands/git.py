"""The git that the commands need. Nothing here writes to the repository, its index or its work tree."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from ..errors import UsageError


class GitFailed(UsageError):
    pass


def head(folder: Path) -> tuple[str | None, bool]:
    """The commit, if there is one, and whether the folder differs from it."""
    try:
        return _git(folder, "rev-parse", "--verify", "HEAD"), bool(_git(folder, "status", "--porcelain", "--", "."))
    except GitFailed:
        return None, False


def subject(folder: Path) -> str:
    return _git(folder, "log", "-1", "--no-show-signature", "--format=%s")[:200]


def top_level(folder: Path) -> Path:
    try:
        return Path(_git(folder, "rev-parse", "--show-toplevel")).resolve()
    except GitFailed as error:
        raise UsageError(f"a gate needs {folder} to be in a git repository: {error}") from None


def merge_base(folder: Path, ref: str) -> str:
    try:
        commit = _git(folder, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except GitFailed:
        raise UsageError(f"--base: git knows no commit {ref!r}; fetch it first, or name it as origin/BRANCH") from None
    try:
        return _git(folder, "merge-base", "HEAD", commit)
    except GitFailed:
        shallow = _git(folder, "rev-parse", "--is-shallow-repository") == "true"
        advice = "this clone is shallow: run `git fetch --unshallow`" if shallow else "they share no history"
        raise UsageError(f"--base: HEAD and {ref!r} have no merge base; {advice}") from None


def changed_files(repository: Path, commit: str) -> set[str]:
    """Between the commit and the work tree, whether committed, staged or neither. Ignored files do not count."""
    # On a copy of the index, since `git diff` refreshes the one that it reads.
    with tempfile.TemporaryDirectory() as scratch:
        index = str(shutil.copy2(repository / _git(repository, "rev-parse", "--git-path", "index"), scratch))
        options = ("--name-only", "--no-renames", "--ignore-submodules=none", "-z")
        tracked = _git(repository, "-c", "core.splitIndex=false", "diff", *options, commit, "--", GIT_INDEX_FILE=index)
    untracked = _git(repository, "ls-files", "--others", "--exclude-standard", "-z")
    return set(f"{tracked}\0{untracked}".split("\0")) - {""}


def files_not_ignored(folder: Path) -> set[Path] | None:
    """None outside a repository, and in a folder that is itself ignored."""
    try:
        names = _git(folder, "ls-files", "--cached", "--others", "--exclude-standard", "-z").split("\0")
    except GitFailed:
        return None
    paths = {folder / name for name in names if name}
    nested = [files_not_ignored(path) or set() for path in paths if path != folder and (path / ".git").exists()]
    return paths.union(*nested) or None


def export(repository: Path, commit: str, destination: Path) -> None:
    """Write out a commit's files, and those of the submodules that are checked out."""
    destination.mkdir(parents=True, exist_ok=True)
    # Through an index of its own: `git worktree` leaves records behind, and `git archive` obeys export-ignore.
    with tempfile.TemporaryDirectory() as scratch:
        index = str(Path(scratch, "index"))
        _git(
            repository, "-c", "core.splitIndex=false", "read-tree", "--no-sparse-checkout", commit, GIT_INDEX_FILE=index
        )
        _git(repository, "checkout-index", "--all", f"--prefix={destination}/", GIT_INDEX_FILE=index)
    for entry in _git(repository, "ls-tree", "-r", "-d", "-z", commit).split("\0"):
        details, _, path = entry.partition("\t")
        if " commit " in details and (repository / path / ".git").exists():
            export(repository / path, details.split()[2], destination / path)


def _git(folder: Path, *arguments: str, **variables: str) -> str:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except FileNotFoundError:
        raise GitFailed("git is not installed") from None
    if done.returncode:
        raise GitFailed(f"git {' '.join(arguments)}: {done.stderr.strip()}")
    return done.stdout.rstrip("\n")

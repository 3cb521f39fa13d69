"""Runs the git commands that kernelgate needs. None changes the repository's work tree, index or branches."""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .errors import UsageError
from .redaction import escape_surrogates

_MAX_LFS_POINTER_BYTES = 1024
_BRANCH_VARIABLES = ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME", "BUILDKITE_BRANCH")
# Options that make git write every file of a commit as it is stored, whatever the user's configuration says.
_PLAIN_CHECKOUT = (
    *("-c", "core.splitIndex=false"),
    *("-c", "core.sparseCheckout=false"),
    *("-c", "core.fsmonitor=false"),
    *("-c", "core.bare=false"),
    *("-c", "filter.lfs.process="),
    *("-c", "filter.lfs.smudge="),
    *("-c", "filter.lfs.required=false"),
)


class GitFailed(UsageError):
    """A git command exited with an error, or git is not installed."""


def head_commit_and_dirtiness(folder: Path) -> tuple[str | None, bool]:
    """Return the hash of HEAD, or None if there is no commit, and whether the folder has uncommitted changes."""
    try:
        return _run_git(folder, "rev-parse", "--verify", "HEAD"), bool(
            _run_git(folder, "status", "--porcelain", "--", ".")
        )
    except GitFailed:
        return None, False


class Commit(NamedTuple):
    hash: str
    # In UTC, as a run writes its times.
    time: str
    subject: str


def read_commit(folder: Path, commit: str = "HEAD") -> Commit:
    """Return the hash, the commit time and the subject of one commit."""
    return log(folder, "-1", commit)[0]


def log(folder: Path, *arguments: str) -> list[Commit]:
    """List commits as `git log` would with these arguments, but the oldest first."""
    formatting = (
        "--no-show-signature",
        "--date=format-local:%Y-%m-%dT%H:%M:%SZ",
        "--format=%H %cd %<(200,trunc)%s",
        "-z",
    )
    entries = escape_surrogates(_run_git(folder, "log", *formatting, *arguments, "--", TZ="UTC")).split("\0")
    return [Commit(*(part.strip() for part in entry.split(" ", 2))) for entry in reversed(entries) if entry]


def current_branch(folder: Path) -> str:
    """Return the name of the branch that is checked out, or "" if it is unknown.

    CI systems check out a bare commit, and give the branch in an environment variable.
    """
    with contextlib.suppress(GitFailed):
        return escape_surrogates(_run_git(folder, "symbolic-ref", "HEAD").removeprefix("refs/heads/"))
    return escape_surrogates(next(filter(None, map(os.environ.get, _BRANCH_VARIABLES)), ""))


def resolve_commit(folder: Path, ref: str) -> str | None:
    """Return the full hash of the commit that `ref` names, or None if git knows no such commit."""
    with contextlib.suppress(GitFailed):
        return _run_git(folder, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    return None


def default_branch(folder: Path) -> str:
    """Return the name of origin's default branch, or "" if the clone has not recorded it."""
    with contextlib.suppress(GitFailed):
        return _run_git(folder, "symbolic-ref", "refs/remotes/origin/HEAD").removeprefix("refs/remotes/origin/")
    return ""


def is_shallow(folder: Path) -> bool:
    """Return whether the folder's repository is a shallow clone."""
    return _run_git(folder, "rev-parse", "--is-shallow-repository") == "true"


def is_ancestor(folder: Path, commit: str, of: str) -> bool:
    """Return whether `commit`, a full hash, is the commit `of` or one of its ancestors."""
    with contextlib.suppress(GitFailed):
        return _run_git(folder, "merge-base", commit, of) == commit
    return False


def bisect_candidates(folder: Path, bad: str, good: Collection[str]) -> list[str]:
    """List `bad` and those of its ancestors that no good commit has, with the best midpoints first."""
    lines = _run_git(folder, "rev-list", "--bisect-all", bad, "--not", *good, "--").splitlines()
    return [line.split()[0] for line in lines]


def top_level(folder: Path) -> Path:
    """Return the root of the repository that holds a folder, or raise UsageError if there is none."""
    try:
        return Path(_run_git(folder, "rev-parse", "--show-toplevel")).resolve()
    except GitFailed as error:
        raise UsageError(f"a gate needs {folder} to be in a git repository: {error}") from None


def require_commit(folder: Path, ref: str, flag: str) -> str:
    """Return the hash of the commit that `ref` names, or raise a UsageError that blames the option `flag`."""
    commit = resolve_commit(folder, ref)
    if not commit:
        raise UsageError(f"{flag}: git knows no commit {ref!r}; fetch it first, or name it as origin/BRANCH")
    return commit


def merge_base(folder: Path, ref: str) -> str:
    """Return the merge base of HEAD and `ref`, or raise UsageError if they have none."""
    commit = require_commit(folder, ref, "--base")
    try:
        return _run_git(folder, "merge-base", "HEAD", commit)
    except GitFailed:
        shallow = is_shallow(folder)
        advice = "this clone is shallow: run `git fetch --unshallow`" if shallow else "they share no history"
        raise UsageError(f"--base: HEAD and {ref!r} have no merge base; {advice}") from None


def changed_files(repository: Path, commit: str) -> set[str]:
    """Return the paths that differ between a commit and the work tree, including untracked but not ignored files."""
    # On a copy of the index, since `git diff` refreshes the one that it reads.
    with tempfile.TemporaryDirectory() as scratch:
        index = str(shutil.copy2(repository / _run_git(repository, "rev-parse", "--git-path", "index"), scratch))
        options = ("--name-only", "--no-renames", "--ignore-submodules=none", "-z")
        tracked = _run_git(
            repository, "-c", "core.splitIndex=false", "diff", *options, commit, "--", GIT_INDEX_FILE=index
        )
    untracked = _run_git(repository, "ls-files", "--others", "--exclude-standard", "-z")
    return set(f"{tracked}\0{untracked}".split("\0")) - {""}


def files_not_ignored(folder: Path) -> set[Path] | None:
    """Return the files under a folder that git does not ignore, including those of submodules.

    Returns None outside a repository, and in a folder that is itself ignored.
    """
    try:
        names = _run_git(folder, "ls-files", "--cached", "--others", "--exclude-standard", "-z").split("\0")
    except GitFailed:
        return None
    paths = {folder / name for name in names if name}
    nested = [files_not_ignored(path) or set() for path in paths if path != folder and (path / ".git").exists()]
    return paths.union(*nested) or None


def tracked_files(folder: Path) -> set[Path]:
    """Return the files under a folder that git tracks, those of submodules included. Outside a repository, none."""
    try:
        names = _run_git(folder, "ls-files", "--cached", "--recurse-submodules", "-z").split("\0")
    except GitFailed:
        return set()
    return {folder / name for name in names if name}


def ignored_files(repository: Path) -> list[str]:
    """List the ignored files, without looking inside folders that are ignored whole."""
    names = _run_git(repository, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory", "-z")
    return [name for name in names.split("\0") if name and not name.endswith("/")]


def export_commit(repository: Path, commit: str, destination: Path, work_tree: Path | None = None) -> list[str]:
    """Check a commit out into `destination`, and describe the submodules and LFS files that could not be fetched.

    The checkout shares the repository's objects, and includes the submodules that the work tree has checked out. Pass
    `work_tree` if `repository` is a bare clone that was made only to fetch the commit.
    """
    work_tree = work_tree or repository
    _init_with_shared_objects(repository, commit, destination)
    # `git worktree` leaves records behind, and `git archive` obeys export-ignore. This also fetches all that a partial
    # clone lacks at once.
    variables = {"GIT_INDEX_FILE": str(destination / ".git/index"), "GIT_WORK_TREE": str(destination)}
    variables["GIT_DIR"] = _run_git(repository, "rev-parse", "--absolute-git-dir")
    _run_git(repository, *_PLAIN_CHECKOUT, "read-tree", "--reset", "-u", "--no-recurse-submodules", commit, **variables)
    missing = _resolve_lfs_pointers(repository, work_tree, destination)
    for entry in _run_git(repository, "ls-tree", "-r", "-d", "-z", commit).split("\0"):
        details, _, path = entry.partition("\t")
        if " commit " in details and (work_tree / path / ".git").exists():
            try:
                missing += _export_submodule(work_tree / path, details.split()[2], destination / path)
            except GitFailed as error:
                missing.append(f"the submodule {path} ({error})")
    return missing


def _init_with_shared_objects(repository: Path, commit: str, destination: Path) -> None:
    """Create a repository in `destination` that shares the objects of `repository` and has HEAD at `commit`.

    Tags are copied too, since builds ask git for their version.
    """
    common = repository / _run_git(repository, "rev-parse", "--git-common-dir")
    destination.mkdir(parents=True, exist_ok=True)
    hashing = _run_git(repository, "rev-parse", "--show-object-format")
    _run_git(
        destination,
        f"--git-dir={destination}/.git",
        "--work-tree=.",
        "init",
        "-q",
        "--template=",
        f"--object-format={hashing}",
        GIT_DEFAULT_REF_FORMAT="files",  # HEAD and the tags are written below as that format has them
    )
    (destination / ".git/objects/info/alternates").write_bytes(os.fsencode(common.resolve() / "objects"))
    if (common / "shallow").exists():
        shutil.copy(common / "shallow", destination / ".git")
    tags = _run_git(repository, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (destination / ".git/packed-refs").write_bytes(os.fsencode("".join(f"{line}\n" for line in tags.splitlines())))
    (destination / ".git/HEAD").write_text(f"{commit}\n")


def _export_submodule(submodule: Path, commit: str, destination: Path) -> list[str]:
    """Check out a submodule's commit into `destination`, fetching it if needed, and describe what is missing."""
    with contextlib.suppress(GitFailed):
        _run_git(submodule, "cat-file", "-e", f"{commit}^{{tree}}")
        return export_commit(submodule, commit, destination)
    # A shallow clone lacks the commit. It is fetched elsewhere, with the submodule's own remote and credentials.
    fetched = destination.with_name(f".{destination.name}.git")
    _run_git(destination.parent, "init", "-q", "--bare", "--template=", str(fetched))
    config = (submodule / _run_git(submodule, "rev-parse", "--git-path", "config")).resolve()
    settings = ("-c", f"include.path={config}", "-c", "core.bare=true")
    _run_git(
        fetched,
        *settings,
        "fetch",
        "-q",
        "--depth=1",
        "--no-tags",
        "origin",
        commit,
        GIT_DIR=".",
        GIT_TERMINAL_PROMPT="0",
    )
    return export_commit(fetched, commit, destination, work_tree=submodule)


def _resolve_lfs_pointers(repository: Path, work_tree: Path, destination: Path) -> list[str]:
    """Replace the Git LFS pointers in `destination` with their files, and describe those that cannot be fetched.

    A file is copied from the work tree if it is the same there, and otherwise fetched from LFS.
    """
    missing = []
    for name in filter(None, _run_git(destination, "ls-files", "-z", ":(attr:filter=lfs)").split("\0")):
        path, current = destination / name, work_tree / name
        if not path.is_file() or path.stat().st_size >= _MAX_LFS_POINTER_BYTES:
            continue
        pointer = path.read_bytes()
        object_id = re.search(rb"^oid sha256:(\w+)$", pointer, re.MULTILINE)
        if not object_id:
            continue
        if current.is_file():
            with current.open("rb") as file:
                if file.read(_MAX_LFS_POINTER_BYTES).startswith(pointer[:30]):  # the user has not fetched it either
                    continue
                file.seek(0)
                if hashlib.file_digest(file, "sha256").hexdigest() == object_id[1].decode():
                    shutil.copyfile(current, path)
                    continue
        command = ["git", *_safe_directory_options(repository), "lfs", "smudge", "--", name]
        with path.open("wb") as file:
            smudged = subprocess.run(command, cwd=repository, input=pointer, stdout=file, stderr=subprocess.DEVNULL)
        if smudged.returncode:
            missing.append(f"the LFS file {name}")
    return missing


def _safe_directory_options(folder: Path) -> list[str]:
    """Return the options that make git trust a folder's repository, if the folder and the repository have one owner.

    In a CI container both often belong to another user. Trust adds no risk, as the project's code is run anyway.
    """
    top = next((parent for parent in (folder, *folder.parents) if os.path.exists(parent / ".git")), None)
    if top and (top / ".git").stat().st_uid == folder.stat().st_uid:
        return ["-c", f"safe.directory={top.resolve()}"]
    return []


def _run_git(folder: Path, *arguments: str, **variables: str) -> str:
    """Run git in a folder with extra environment variables, and return its output or raise GitFailed."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *_safe_directory_options(folder), *arguments],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
        )
    except FileNotFoundError:
        raise GitFailed("git is not installed") from None
    if done.returncode:
        raise GitFailed(f"git {' '.join(arguments)}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).rstrip("\n")

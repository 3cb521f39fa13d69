"""The git that the commands need. Nothing here changes the repository's work tree, index or branches."""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .errors import UsageError
from .redaction import escape

_LARGEST_POINTER = 1024
_BRANCH_VARIABLES = ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME", "BUILDKITE_BRANCH")
_PLAIN_CHECKOUT = [
    word
    for setting in (
        *("core.splitIndex=false", "core.sparseCheckout=false", "core.fsmonitor=false", "core.bare=false"),
        *("filter.lfs.process=", "filter.lfs.smudge=", "filter.lfs.required=false"),
    )
    for word in ("-c", setting)
]


class GitFailed(UsageError):
    pass


def head(folder: Path) -> tuple[str | None, bool]:
    """Give the commit, if there is one, and whether the folder differs from it."""
    try:
        return _git(folder, "rev-parse", "--verify", "HEAD"), bool(_git(folder, "status", "--porcelain", "--", "."))
    except GitFailed:
        return None, False


class Commit(NamedTuple):
    hash: str
    # In UTC, as a run writes its times.
    time: str
    subject: str


def describe(folder: Path, commit: str = "HEAD") -> Commit:
    return log(folder, "-1", commit)[0]


def log(folder: Path, *arguments: str) -> list[Commit]:
    """List commits as `git log` would with these arguments, but the oldest first."""
    form = ("--no-show-signature", "--date=format-local:%Y-%m-%dT%H:%M:%SZ", "--format=%H %cd %<(200,trunc)%s", "-z")
    entries = escape(_git(folder, "log", *form, *arguments, "--", TZ="UTC")).split("\0")
    return [Commit(*(part.strip() for part in entry.split(" ", 2))) for entry in reversed(entries) if entry]


def branch(folder: Path) -> str:
    """Name the branch that is checked out. CI systems check out a commit, and say the branch in a variable."""
    with contextlib.suppress(GitFailed):
        return escape(_git(folder, "symbolic-ref", "HEAD").removeprefix("refs/heads/"))
    return escape(next(filter(None, map(os.environ.get, _BRANCH_VARIABLES)), ""))


def resolve(folder: Path, ref: str) -> str | None:
    with contextlib.suppress(GitFailed):
        return _git(folder, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    return None


def default_branch(folder: Path) -> str:
    """Name the branch that the remote has as its own, if the clone has noted it."""
    with contextlib.suppress(GitFailed):
        return _git(folder, "symbolic-ref", "refs/remotes/origin/HEAD").removeprefix("refs/remotes/origin/")
    return ""


def is_shallow(folder: Path) -> bool:
    return _git(folder, "rev-parse", "--is-shallow-repository") == "true"


def is_ancestor(folder: Path, commit: str, of: str) -> bool:
    with contextlib.suppress(GitFailed):
        return _git(folder, "merge-base", commit, of) == commit
    return False


def suspects(folder: Path, bad: str, good: Collection[str]) -> list[str]:
    """List a bad commit and its ancestors that no good one has. Those that halve the list best come first."""
    lines = _git(folder, "rev-list", "--bisect-all", bad, "--not", *good, "--").splitlines()
    return [line.split()[0] for line in lines]


def top_level(folder: Path) -> Path:
    try:
        return Path(_git(folder, "rev-parse", "--show-toplevel")).resolve()
    except GitFailed as error:
        raise UsageError(f"a gate needs {folder} to be in a git repository: {error}") from None


def require_commit(folder: Path, ref: str, flag: str) -> str:
    if not (commit := resolve(folder, ref)):
        raise UsageError(f"{flag}: git knows no commit {ref!r}; fetch it first, or name it as origin/BRANCH")
    return commit


def merge_base(folder: Path, ref: str) -> str:
    commit = require_commit(folder, ref, "--base")
    try:
        return _git(folder, "merge-base", "HEAD", commit)
    except GitFailed:
        shallow = is_shallow(folder)
        advice = "this clone is shallow: run `git fetch --unshallow`" if shallow else "they share no history"
        raise UsageError(f"--base: HEAD and {ref!r} have no merge base; {advice}") from None


def changed_files(repository: Path, commit: str) -> set[str]:
    """List what differs between a commit and the work tree, committed or not. Ignored files do not count."""
    # On a copy of the index, since `git diff` refreshes the one that it reads.
    with tempfile.TemporaryDirectory() as scratch:
        index = str(shutil.copy2(repository / _git(repository, "rev-parse", "--git-path", "index"), scratch))
        options = ("--name-only", "--no-renames", "--ignore-submodules=none", "-z")
        tracked = _git(repository, "-c", "core.splitIndex=false", "diff", *options, commit, "--", GIT_INDEX_FILE=index)
    untracked = _git(repository, "ls-files", "--others", "--exclude-standard", "-z")
    return set(f"{tracked}\0{untracked}".split("\0")) - {""}


def changed_lines(repository: Path, commit: str) -> dict[str, list[range]]:
    """Give the lines of the work tree's Python files that a commit lacks, which is all those of an untracked file."""
    found = {}
    for path in (path for path in changed_files(repository, commit) if path.endswith(".py")):
        options = ("--unified=0", "--no-ext-diff", "--no-color", commit, "--", f":(literal){path}")
        patch = _git(repository, "-c", "diff.autoRefreshIndex=false", "diff", *options)
        hunks = re.findall(r"^@@ \S+ \+(\d+)(?:,(\d+))? @@", patch, re.MULTILINE)
        spans = [range(int(first), int(first) + int(count or 1)) for first, count in hunks]
        found[path] = spans if patch else [range(1, sys.maxsize)]
    return found


def files_not_ignored(folder: Path) -> set[Path] | None:
    """List a folder's files and its submodules'. None outside a repository, and in a folder that is itself ignored."""
    try:
        names = _git(folder, "ls-files", "--cached", "--others", "--exclude-standard", "-z").split("\0")
    except GitFailed:
        return None
    paths = {folder / name for name in names if name}
    nested = [files_not_ignored(path) or set() for path in paths if path != folder and (path / ".git").exists()]
    return paths.union(*nested) or None


def ignored_files(repository: Path) -> list[str]:
    """List the ignored files, without looking inside folders that are ignored whole."""
    names = _git(repository, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory", "-z")
    return [name for name in names.split("\0") if name and not name.endswith("/")]


def export(repository: Path, commit: str, destination: Path, work_tree: Path | None = None) -> list[str]:
    """Write out a commit as a checkout that borrows the repository's objects, with the submodules that are checked out.

    Returns what could not be had. `work_tree` is the repository's own, where `repository` is a stand-in for it.
    """
    work_tree = work_tree or repository
    _init_beside(repository, commit, destination)
    # `git worktree` leaves records behind, and `git archive` obeys export-ignore. This also fetches all that a partial
    # clone lacks at once.
    variables = {"GIT_INDEX_FILE": str(destination / ".git/index"), "GIT_WORK_TREE": str(destination)}
    variables["GIT_DIR"] = _git(repository, "rev-parse", "--absolute-git-dir")
    _git(repository, *_PLAIN_CHECKOUT, "read-tree", "--reset", "-u", "--no-recurse-submodules", commit, **variables)
    missing = _fill_in_large_files(repository, work_tree, destination)
    for entry in _git(repository, "ls-tree", "-r", "-d", "-z", commit).split("\0"):
        details, _, path = entry.partition("\t")
        if " commit " in details and (work_tree / path / ".git").exists():
            try:
                missing += _export_submodule(work_tree / path, details.split()[2], destination / path)
            except GitFailed as error:
                missing.append(f"the submodule {path} ({error})")
    return missing


def _init_beside(repository: Path, commit: str, destination: Path) -> None:
    """Make a repository at a commit and with the tags, since builds ask git for their version."""
    common = repository / _git(repository, "rev-parse", "--git-common-dir")
    destination.mkdir(parents=True, exist_ok=True)
    hashing = _git(repository, "rev-parse", "--show-object-format")
    _git(
        destination,
        f"--git-dir={destination}/.git",
        "--work-tree=.",
        "init",
        "-q",
        "--template=",
        f"--object-format={hashing}",
    )
    (destination / ".git/objects/info/alternates").write_bytes(os.fsencode(common.resolve() / "objects"))
    if (common / "shallow").exists():
        shutil.copy(common / "shallow", destination / ".git")
    tags = _git(repository, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (destination / ".git/packed-refs").write_bytes(os.fsencode("".join(f"{line}\n" for line in tags.splitlines())))
    (destination / ".git/HEAD").write_text(f"{commit}\n")


def _export_submodule(submodule: Path, commit: str, destination: Path) -> list[str]:
    with contextlib.suppress(GitFailed):
        _git(submodule, "cat-file", "-e", f"{commit}^{{tree}}")
        return export(submodule, commit, destination)
    # A shallow clone lacks the commit. It is fetched elsewhere, with the submodule's own remote and credentials.
    fetched = destination.with_name(f".{destination.name}.git")
    _git(destination.parent, "init", "-q", "--bare", "--template=", str(fetched))
    config = (submodule / _git(submodule, "rev-parse", "--git-path", "config")).resolve()
    settings = ("-c", f"include.path={config}", "-c", "core.bare=true")
    _git(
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
    return export(fetched, commit, destination, work_tree=submodule)


def _fill_in_large_files(repository: Path, work_tree: Path, destination: Path) -> list[str]:
    """Replace Git LFS pointers with their files: from the work tree where they are the same, and else from LFS."""
    missing = []
    for name in filter(None, _git(destination, "ls-files", "-z", ":(attr:filter=lfs)").split("\0")):
        path, current = destination / name, work_tree / name
        pointer = path.read_bytes() if path.is_file() and path.stat().st_size < _LARGEST_POINTER else b""
        if not (found := re.search(rb"^oid sha256:(\w+)$", pointer, re.MULTILINE)):
            continue
        if current.is_file():
            with current.open("rb") as file:
                if file.read(_LARGEST_POINTER).startswith(pointer[:30]):  # the user has not fetched it either
                    continue
                file.seek(0)
                if hashlib.file_digest(file, "sha256").hexdigest() == found[1].decode():
                    shutil.copyfile(current, path)
                    continue
        with path.open("wb") as file:
            command = ["git", *_trust(repository), "lfs", "smudge", "--", name]
            if subprocess.run(
                command, cwd=repository, input=pointer, stdout=file, stderr=subprocess.DEVNULL
            ).returncode:
                missing.append(f"the LFS file {name}")
    return missing


def _trust(folder: Path) -> list[str]:
    """Trust a repository of another user if the project is theirs too, as in a CI container: its code is run anyway."""
    top = next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)
    is_theirs = top and (top / ".git").stat().st_uid == folder.stat().st_uid
    return ["-c", f"safe.directory={top.resolve()}"] if top and is_theirs else []


def _git(folder: Path, *arguments: str, **variables: str) -> str:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *_trust(folder), *arguments],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
        )
    except FileNotFoundError:
        raise GitFailed("git is not installed") from None
    if done.returncode:
        raise GitFailed(f"git {' '.join(arguments)}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).rstrip("\n")

"""Digests what a build or a run depends on outside the project: environment variables, programs and Python packages.

Each has its own digest under its name, so that a change can be named and no value is ever stored.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ..redaction import is_secret
from .sources import LOADABLE, file_digest

# These variables only say which job, shell or session this is. All others count, since any may be a flag to some tool.
_SESSION_VARIABLE = re.compile(
    r"_|PWD|OLDPWD|SHLVL|HOSTNAME|TMPDIR|COLUMNS|LINES|DISPLAY|WINDOWID|STY|INVOCATION_ID|JOURNAL_STREAM"
    r"|(TERM|TMUX|SSH|VSCODE|DBUS|SYSTEMD|XDG_SESSION|RAY)(_.*)?|KERNELGATE_STORE|PYTEST_(CURRENT_TEST|XDIST_.*)"
    r"|(GITHUB|RUNNER|ACTIONS|GITLAB|BUILDKITE|CIRCLE|JENKINS|HUDSON|SLURM|SLURMD|SRUN|KUBERNETES)_.*"
    r"|CI_(JOB|PIPELINE|COMMIT|MERGE_REQUEST|OPEN_MERGE|RUNNER|CONCURRENT|NODE|REPOSITORY|REGISTRY|DEPENDENCY)_.*"
    r"|BUILD_(ID|NUMBER|TAG|URL|DISPLAY_NAME)|(RUN|JOB)_(ID|.*URL|NAME|BASE_NAME)|EXECUTOR_NUMBER|NODE_NAME"
    r"|BRANCH_NAME|CHANGE_(ID|URL|TITLE|AUTHOR.*|BRANCH|TARGET)|GIT_(PREVIOUS_.*|COMMIT|BRANCH)"
)
# A secret of this length is a generated credential, which many jobs are given afresh.
_SHORTEST_CREDENTIAL = 16
_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/])/[^\s:;'\"]+")
_TOOLKITS = ("/usr/local/cuda", "/opt/rocm")
# A line of a package's RECORD that lists a program.
_INSTALLED_PROGRAM = re.compile(rb"^(\.\./[^,\n]*bin/[^,\n]*),", re.MULTILINE)
_FIRST_PART_OF_A_PATH = re.compile(rb"^[^/,\n]+", re.MULTILINE)


def digest_variables(command: str = "") -> dict[str, str]:
    """Return a dict from "$NAME" to a digest of the value of each environment variable, for noticing later changes.

    Credentials are left out, and a short secret gets only a truncated digest. Variables that differ in every job are
    left out too, unless the shell `command` names them.
    """
    named = set(re.findall(r"\$\{?(\w+)", command))
    digests = {}
    for name, value in os.environ.items():
        digest = _digest(value)
        if is_secret(name, value):
            if len(value) < _SHORTEST_CREDENTIAL:
                digests[f"${name}"] = digest[:4]  # too short to confirm a guess by
        elif name in named or not _SESSION_VARIABLE.fullmatch(name):
            digests[f"${name}"] = digest
    return digests


def import_path(python: str = sys.executable) -> list[Path]:
    """Return the folders on the `sys.path` of the interpreter `python`, or none if it cannot be run."""
    entries = sys.path
    if python != sys.executable:
        program = "import json, sys; print(json.dumps(sys.path))"
        answer = subprocess.run([python, "-c", program], capture_output=True)
        if answer.returncode or not answer.stdout:
            return []  # it runs nothing either, which the worker that needs it will report
        entries = json.loads(answer.stdout.splitlines()[-1])
    return [Path(entry).absolute() for entry in entries if entry]


def digest_software(folders: Sequence[Path], root: Path, command: str = "") -> dict[str, str]:
    """Return a digest, by name, of each Python package in the import path `folders`, and of each reachable program.

    Programs that the shell `command` names count too. The project at `root` is left out, however it is installed,
    since its files are compared one by one.
    """
    digests: dict[str, str] = {}
    programs_of_packages: set[str] = set()
    for folder in folders:
        for package in [*folder.glob("*.dist-info"), *folder.glob("*.egg-info")]:
            # RECORD has the hashes of a package's files and programs, whose times change with each installation.
            record = _read_or_empty(package / "RECORD") or _read_or_empty(package / "PKG-INFO")
            for program in _INSTALLED_PROGRAM.findall(record):
                programs_of_packages.add(os.path.normpath(folder / os.fsdecode(program)))
            if not _overlaps_project(_find_package_origin(package), root):
                digests.setdefault(package.stem, _digest(record))
        if not _is_python_installation_folder(folder) and not _overlaps_project(folder, root):
            digests |= {str(module): file_digest(module) for module in _list_loadable_files(folder)}
    return digests | _digest_programs(_find_programs(command) - programs_of_packages, root)


def _digest_programs(programs: Iterable[str], root: Path) -> dict[str, str]:
    """Return each program's size and modification time, or for one inside the project at `root`, a content digest."""
    digests = {}
    for program in programs:
        if program.startswith(f"{root}/"):  # each checkout gives it another time
            digests[program] = file_digest(Path(program))
            continue
        with suppress(OSError):
            status = os.stat(program)  # noqa: PTH116 (there are thousands)
            digests[program] = f"{status.st_size} {status.st_mtime_ns}"
    return digests


def _find_programs(command: str) -> set[str]:
    """Return the executables on PATH, and those that `command` or a variable such as CC or CUDA_HOME points to."""
    values = [value for name, value in os.environ.items() if not _SESSION_VARIABLE.fullmatch(name)]
    named = {path for text in (command, *values) for path in _ABSOLUTE_PATH.findall(text)}
    folders = {*os.get_exec_path(), *(f"{prefix}/bin" for prefix in (*named, *_TOOLKITS))}
    paths = list(named)
    for folder in filter(os.path.isabs, folders):
        with suppress(OSError):
            paths += [entry.path for entry in os.scandir(folder)]
    return {path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)}


def _is_python_installation_folder(folder: Path) -> bool:
    """Return whether a folder is filled by a package manager, as site-packages is, or is part of Python itself."""
    return folder.name in ("site-packages", "dist-packages", "lib-dynload") or (folder / "os.py").exists()


def _list_loadable_files(folder: Path) -> Iterable[Path]:
    """Return the modules and libraries in a folder that PYTHONPATH or an editable install puts on the import path.

    What a package manager has put there, as `pip install --target` does, is left out. It may be gigabytes.
    """
    installed: set[str] = set()
    for record in folder.glob("*.*-info/RECORD"):
        installed.update(map(os.fsdecode, _FIRST_PART_OF_A_PATH.findall(_read_or_empty(record))))
    paths = [entry for entry in folder.glob("*") if entry.name not in installed]
    for package in folder.glob("*/__init__.py"):
        if package.parent.name not in installed:
            paths += package.parent.rglob("*")
    return (path for path in paths if LOADABLE.fullmatch(path.name))


def _find_package_origin(package: Path) -> Path:
    """Return the local folder from which a Python package was installed, given its metadata folder `package`.

    If it was not installed from a local path, return the folder that holds the metadata, such as site-packages.
    """
    with suppress(ValueError, KeyError):
        url = urlsplit(json.loads(_read_or_empty(package / "direct_url.json"))["url"])
        if url.scheme == "file":
            return Path(unquote(url.path))
    return package.parent


def _overlaps_project(folder: Path, root: Path) -> bool:
    """Return whether a folder holds the project at `root` or is part of it. An environment in the project is not."""
    return not _is_python_installation_folder(folder) and (folder.is_relative_to(root) or root.is_relative_to(folder))


def _read_or_empty(path: Path) -> bytes:
    """Return a file's contents, or no bytes if it cannot be read."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _digest(value: str | bytes) -> str:
    """Return a short SHA-256 digest of a text or of bytes."""
    return hashlib.sha256(os.fsencode(value)).hexdigest()[:16]

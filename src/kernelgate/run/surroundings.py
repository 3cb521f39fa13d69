"""What a build or a run depends on outside the project: environment variables, programs and Python packages.

Each is given as digests by name, so that a change can be named and no value is ever stored.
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

# They say which job, shell or session this is. All others count, since any may be a flag to some tool.
_OF_THE_SESSION = re.compile(
    r"_|PWD|OLDPWD|SHLVL|HOSTNAME|TMPDIR|COLUMNS|LINES|DISPLAY|WINDOWID|STY|INVOCATION_ID|JOURNAL_STREAM"
    r"|(TERM|TMUX|SSH|VSCODE|DBUS|SYSTEMD|XDG_SESSION|RAY)(_.*)?|KERNELGATE_STORE|PYTEST_(CURRENT_TEST|XDIST_.*)"
    r"|(GITHUB|RUNNER|ACTIONS|GITLAB|BUILDKITE|CIRCLE|JENKINS|HUDSON|SLURM|SLURMD|SRUN|KUBERNETES)_.*"
    r"|CI_(JOB|PIPELINE|COMMIT|MERGE_REQUEST|OPEN_MERGE|RUNNER|CONCURRENT|NODE|REPOSITORY|REGISTRY|DEPENDENCY)_.*"
    r"|BUILD_(ID|NUMBER|TAG|URL|DISPLAY_NAME)|(RUN|JOB)_(ID|.*URL|NAME|BASE_NAME)|EXECUTOR_NUMBER|NODE_NAME"
    r"|BRANCH_NAME|CHANGE_(ID|URL|TITLE|AUTHOR.*|BRANCH|TARGET)|GIT_(PREVIOUS_.*|COMMIT|BRANCH)"
)
# A secret of this length is a generated credential, which many jobs are given afresh.
_SHORTEST_CREDENTIAL = 16
_TOOLKITS = ("/usr/local/cuda", "/opt/rocm")
_INSTALLED_PROGRAM = re.compile(rb"^(\.\./[^,\n]*bin/[^,\n]*),", re.MULTILINE)


def variables(command: str = "") -> dict[str, str]:
    """Digest the environment variables, without those that differ in every job, unless the command names them."""
    named = set(re.findall(r"\$\{?(\w+)", command))
    digests = {}
    for name, value in os.environ.items():
        digest = _digest(value)
        if is_secret(name, value):
            if len(value) < _SHORTEST_CREDENTIAL:
                digests[f"${name}"] = digest[:4]  # too short to confirm a guess by
        elif name in named or not _OF_THE_SESSION.fullmatch(name):
            digests[f"${name}"] = digest
    return digests


def import_path(python: str = sys.executable) -> list[Path]:
    """List the folders from which a Python imports."""
    entries = sys.path
    if python != sys.executable:
        program = "import json, sys; print(json.dumps(sys.path))"
        answer = subprocess.run([python, "-c", program], capture_output=True)
        if answer.returncode or not answer.stdout:
            return []  # it runs nothing either, which the worker that needs it will report
        entries = json.loads(answer.stdout.splitlines()[-1])
    return [Path(entry).absolute() for entry in entries if entry]


def software(folders: Sequence[Path], root: Path, command: str = "") -> dict[str, str]:
    """Digest the packages in these folders of the import path, and the programs that are within reach.

    The project at `root` is left out, however it is installed, since its files are compared one by one.
    """
    digests: dict[str, str] = {}
    # A package's list of files has their contents' hashes. Their times change with each installation.
    installed: set[str] = set()
    for folder in folders:
        packages = [*folder.glob("*.dist-info"), *folder.glob("*.egg-info")]
        for package in packages:
            record = _read(package / "RECORD") or _read(package / "PKG-INFO")
            programs = _INSTALLED_PROGRAM.findall(record)
            installed.update(os.path.normpath(folder / os.fsdecode(program)) for program in programs)
            if not _overlap(_origin(package), root):
                digests.setdefault(package.stem, _digest(record))
        if not _is_of_a_python(folder) and not _overlap(folder, root):
            digests |= {str(module): file_digest(module) for module in _modules(folder)}
    for program in _programs(command) - installed:
        if program.startswith(f"{root}/"):  # each checkout gives it another time
            digests[program] = file_digest(Path(program))
            continue
        with suppress(OSError):
            status = os.stat(program)  # noqa: PTH116 (there are thousands)
            digests[program] = f"{status.st_size} {status.st_mtime_ns}"
    return digests


def _programs(command: str) -> set[str]:
    """List the programs on the path, and those that the command or a variable such as CC or CUDA_HOME points to."""
    values = [value for name, value in os.environ.items() if not _OF_THE_SESSION.fullmatch(name)]
    named = {word for text in (command, *values) for word in re.findall(r"(?<![\w.:/])/[^\s:;'\"]+", text)}
    folders = {*os.get_exec_path(), *(f"{word}/bin" for word in (*named, *_TOOLKITS))}
    paths = list(named)
    for folder in filter(os.path.isabs, folders):
        with suppress(OSError):
            paths += [entry.path for entry in os.scandir(folder)]
    return {path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)}


def _is_of_a_python(folder: Path) -> bool:
    """Whether a folder is filled by a package manager, or is part of Python itself."""
    return folder.name in ("site-packages", "dist-packages", "lib-dynload") or (folder / "os.py").exists()


def _modules(folder: Path) -> Iterable[Path]:
    """List the code in a folder that PYTHONPATH or an editable install puts on the import path."""
    paths = list(folder.glob("*"))
    for package in folder.glob("*/__init__.py"):
        paths += package.parent.rglob("*")
    return (path for path in paths if LOADABLE.fullmatch(path.name))


def _origin(package: Path) -> Path:
    """Find the folder from which a package was installed, or else the one that it lies in."""
    with suppress(ValueError, KeyError):
        url = urlsplit(json.loads(_read(package / "direct_url.json"))["url"])
        if url.scheme == "file":
            return Path(unquote(url.path))
    return package.parent


def _overlap(folder: Path, root: Path) -> bool:
    """Whether a folder holds the project or is part of it. An environment inside the project is not."""
    return not _is_of_a_python(folder) and (folder.is_relative_to(root) or root.is_relative_to(folder))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _digest(value: str | bytes) -> str:
    return hashlib.sha256(os.fsencode(value)).hexdigest()[:16]

"""Runs the manifest's `build` command in a checkout of the base, and keeps the result for later gates."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..execution.process.janitor import Janitor
from ..redaction import redact_and_escape
from ..run import surroundings
from ..run.outputs import cache_folder
from ..shortening import keep_end
from ..store import files

_BUILDS_KEPT = 4
_LOG_CHARACTERS_SHOWN = 4000
# More is read than shown, so that no secret is cut in two before it is hidden.
_LOG_BYTES_READ = 1 << 20


class BuildFailed(Exception):
    """The build command exited with an error. The message ends with the tail of its log."""


@contextmanager
def cached_build(
    identity: Sequence[str], build_in: Callable[[Path], None], python: str = sys.executable
) -> Iterator[Path]:
    """Yield the folder of a cached build, calling `build_in` to fill it unless the same inputs were built before.

    `identity` holds the commit and the command, and `python` is the interpreter that builds. The folder is locked
    against removal while it is in use.
    """
    key = _cache_key(identity, python)
    folder = cache_folder() / "bases" / key
    with files.reporting_write_errors(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock").open("w")  # also marks it as recently used
    with lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        built_marker = folder / "built"
        if not built_marker.exists():
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not built_marker.exists():  # another gate may have built it meanwhile
                shutil.rmtree(folder, ignore_errors=True)
                build_in(folder / "tree")  # in place, since builds record their own paths
                built_marker.touch()
            fcntl.flock(lock, fcntl.LOCK_SH)
            _remove_old_builds(folder.parent)
        yield folder / "tree"


def build(command: str, root: Path, python: str, janitor: Janitor) -> None:
    """Run a shell command in a checkout's root, with `python`'s folder first on PATH. Raise BuildFailed if it fails."""
    path = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=root,
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        janitor.kill_session_later(process.pid)
        try:
            status = process.wait()
        finally:
            janitor.kill_session_now(process.pid)
        if status:
            log.seek(max(log.seek(0, os.SEEK_END) - _LOG_BYTES_READ, 0))
            text = redact_and_escape(log.read().decode(errors="backslashreplace"))
            raise BuildFailed(
                f"`{command}` ended with status {status}:\n{keep_end(text.strip(), _LOG_CHARACTERS_SHOWN)}"
            )


def _cache_key(identity: Sequence[str], python: str) -> str:
    """Hash all that a build depends on: `identity`, environment variables, installed software and GPU models."""
    identity_text = " ".join(identity)
    inputs = surroundings.digest_variables(identity_text) | surroundings.digest_software(
        surroundings.import_path(python), Path.cwd(), identity_text
    )
    # Unless it is told otherwise, torch builds an extension for the GPUs that it finds.
    gpu_models = [
        path.read_text().partition("\n")[0] for path in Path("/proc/driver/nvidia/gpus").glob("*/information")
    ]
    return hashlib.sha256(ascii([identity, sorted(inputs.items()), sorted(set(gpu_models))]).encode()).hexdigest()[:16]


def _remove_old_builds(bases: Path) -> None:
    """Delete all but the most recently used cached builds, sparing any that another gate is using."""
    locks = sorted(bases.glob("*.lock"), key=lambda path: path.stat().st_mtime, reverse=True)
    for path in locks[_BUILDS_KEPT:]:
        with path.open() as lock, suppress(BlockingIOError):  # another gate is using it
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path.with_suffix(""), ignore_errors=True)

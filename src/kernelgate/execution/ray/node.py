"""The code that runs on a cluster's node before kernelgate is unpacked there.

Ray sends this module by value, so it imports only the standard library.
"""

import contextlib
import fcntl
import importlib
import importlib.metadata
import io
import os
import pickle
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

PACKAGES = ("torch", "triton", "numpy", "msgspec", "pytest", "packaging", "ray")
_FOLDER_PREFIX = "kernelgate-node-"


def describe_node(gpu_listing_commands: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Return this node's package versions, GPUs, free space, priority and C compiler, as the fields of `NodeFacts`."""
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    cards = []
    for command in gpu_listing_commands:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
            for line in listing.stdout.splitlines():
                card, _, driver_version = line.rpartition(", ")
                cards.append(card)
                versions["driver"] = driver_version
    return {
        "versions": versions,
        "cards": cards,
        "free_bytes": shutil.disk_usage(tempfile.gettempdir()).free,
        "niceness": os.nice(0),
        "has_compiler": bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")),
    }


class DeviceActor:
    """The Ray actor that holds a device. It unpacks what the driver sends, and passes calls on to a `Supervisor`."""

    def install(
        self, archives: Mapping[str, bytes], variables: Mapping[str, str], gpu_listing_commands: Sequence[Sequence[str]]
    ) -> tuple[str, dict[str, Any]]:
        """Prepare this node to run workers: unpack the ZIP `archives` into a new folder, and create a supervisor.

        Return the folder, and a description of the node's packages and GPUs, which `gpu_listing_commands` list.
        `variables` are environment variables for the workers. A local Ray that the run started gets no archives, and no
        description.
        """
        _remove_abandoned_folders()
        # An embedded Ray has a home that is removed however the run ends.
        parent = None if archives else Path.home()
        self._folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=parent)).resolve()
        # The lock lasts as long as this process, and tells other actors that the folder is in use.
        self._folder_lock = os.open(self._folder, os.O_RDONLY)
        fcntl.flock(self._folder_lock, fcntl.LOCK_EX)
        (self._folder / "claimed").touch()
        for name, data in archives.items():
            _unzip(data, self._folder / name)
        if "platform" in archives:  # kernelgate itself
            sys.path.insert(0, str(self._folder / "platform"))
        self._supervisor = importlib.import_module("kernelgate.execution.process.supervisor").Supervisor(variables)
        facts = describe_node(gpu_listing_commands) if archives else {}
        return str(self._folder), facts

    def make_folders(self, folders: Sequence[str]) -> None:
        """Create folders among the unpacked files. A tree's root may hold none of those."""
        for folder in folders:
            (self._folder / folder).mkdir(parents=True, exist_ok=True)

    def list_gpu_ids(self) -> list[str]:
        """Return the GPUs that Ray has granted. Ray can be set not to put them into this process's environment."""
        return [str(gpu_id) for gpu_id in importlib.import_module("ray").get_gpu_ids()]

    def call_supervisor(self, method: str, pickled_arguments: bytes) -> bytes:
        """Call a method of the supervisor, and return its result or InfrastructureError, without the node's secrets.

        Both travel pickled, since the head of a `ray://` cluster would unpickle them, and need not have kernelgate.
        """
        hide_secrets = importlib.import_module("kernelgate.redaction").hide_secrets
        try:
            outcome = hide_secrets(getattr(self._supervisor, method)(*pickle.loads(pickled_arguments)))
        except Exception as error:
            error.args = hide_secrets(error.args)
            if not isinstance(error, importlib.import_module("kernelgate.errors").InfrastructureError):
                raise
            outcome = error
        return pickle.dumps(outcome)

    def take_files(self, folder: str) -> dict[str, bytes]:
        """Return the contents of a folder's files by name, and remove the folder."""
        files = {path.name: path.read_bytes() for path in Path(folder).glob("*")}
        shutil.rmtree(folder, ignore_errors=True)
        return files

    def close(self) -> None:
        """Kill the workers, and remove the unpacked files."""
        self._supervisor.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _unzip(data: bytes, folder: Path) -> None:
    """Extract a bundle's ZIP archive into a folder, restoring the files' names and permissions."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for entry in archive.infolist():
            path = folder / unquote(entry.filename, errors="surrogateescape")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.read(entry))
            mode = entry.external_attr >> 16
            path.chmod((mode & 0o755) | 0o600)


def _remove_abandoned_folders() -> None:
    """Remove the temporary folders that killed actors left behind, which no process holds a lock on."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*/claimed"):
        with contextlib.suppress(OSError):
            lock = os.open(marker.parent, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(marker.parent)
            finally:
                os.close(lock)

"""What runs on a node before kernelgate is there. Ray sends it by value, so it uses only the standard library."""

import contextlib
import fcntl
import importlib
import importlib.metadata
import io
import os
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
_PREFIX = "kernelgate-node-"


def describe(inventories: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Gather the node's facts. Each of `inventories` is a command that lists one kind of GPU."""
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    cards = []
    for query in inventories:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            for line in subprocess.run(
                query, capture_output=True, text=True, check=True, timeout=30
            ).stdout.splitlines():
                card, _, versions["driver"] = line.rpartition(", ")
                cards.append(card)
    return {
        "versions": versions,
        "cards": cards,
        "free_bytes": shutil.disk_usage(tempfile.gettempdir()).free,
        "niceness": os.nice(0),
        "has_compiler": bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")),
    }


class Host:
    """The Ray actor that holds a device. It unpacks what the driver sends, and passes calls on to a `Supervisor`."""

    def install(
        self, archives: Mapping[str, bytes], variables: Mapping[str, str], inventories: Sequence[Sequence[str]]
    ) -> tuple[str, dict[str, Any]]:
        """Unpack each archive under its name, and return their folder with what `describe` says."""
        _remove_abandoned_folders()
        # An embedded Ray gets no archives, and has a home that is removed however the run ends.
        self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=None if archives else Path.home())).resolve()
        self._claim = os.open(self._folder, os.O_RDONLY)
        fcntl.flock(self._claim, fcntl.LOCK_EX)
        (self._folder / "claimed").touch()
        for name, data in archives.items():
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                for entry in archive.infolist():
                    path = self._folder / name / unquote(entry.filename, errors="surrogateescape")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(archive.read(entry))
                    path.chmod(entry.external_attr >> 16 & 0o755 | 0o600)
        if "platform" in archives:
            sys.path.insert(0, str(self._folder / "platform"))
        self._supervisor = importlib.import_module("kernelgate.execution.process.supervisor").Supervisor(variables)
        return str(self._folder), describe(inventories) if archives else {}

    def call(self, method: str, *arguments: Any) -> Any:
        """Call the supervisor, and hide in what comes back the secrets that only this node knows."""
        hide_secrets = importlib.import_module("kernelgate.redaction").hide_secrets
        try:
            return hide_secrets(getattr(self._supervisor, method)(*arguments))
        except Exception as error:
            error.args = hide_secrets(error.args)
            raise

    def take_files(self, folder: str) -> dict[str, bytes]:
        files = {path.name: path.read_bytes() for path in Path(folder).glob("*")}
        shutil.rmtree(folder, ignore_errors=True)
        return files

    def close(self) -> None:
        self._supervisor.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _remove_abandoned_folders() -> None:
    """Remove the folders of actors that were killed, which have lost their locks."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/claimed"):
        with contextlib.suppress(OSError):
            claim = os.open(marker.parent, os.O_RDONLY)
            try:
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(marker.parent)
            finally:
                os.close(claim)

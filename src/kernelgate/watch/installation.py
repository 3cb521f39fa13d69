"""Notices when kernelgate, a Python package or a program such as a compiler changes, so that a watch can restart."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..execution.ray.bundle import list_kernelgate_files
from ..run import surroundings
from .saves import FileStamp, read_stamps

_SECONDS_BETWEEN_CHECKS = 2

# The digests of the packages and programs, and the stamps of kernelgate's own files.
_Software = tuple[dict[str, str], dict[Path, FileStamp | None]]


@dataclass
class SoftwareMonitor:
    """Compares the software outside the project at `root` with the state that it had at first."""

    root: Path
    import_path: Sequence[Path]
    initial: _Software
    last_checked: float

    def has_changed(self, may_skip: bool) -> bool:
        """Return whether kernelgate, an installed package or a program has changed since this monitor was started.

        Looking is slow, so with `may_skip` the answer is simply False if the last look was in the past few seconds.
        """
        if may_skip and time.monotonic() - self.last_checked < _SECONDS_BETWEEN_CHECKS:
            return False
        self.last_checked = time.monotonic()
        return _describe_software(self.import_path, self.root) != self.initial


def start_software_monitor(root: Path) -> SoftwareMonitor:
    """Record the present state of the software outside the project at `root`, and return a monitor for changes."""
    import_path = surroundings.import_path()
    return SoftwareMonitor(root, import_path, _describe_software(import_path, root), time.monotonic())


def _describe_software(import_path: Sequence[Path], root: Path) -> _Software:
    """Return the state of kernelgate, the packages on `import_path` and the programs, without the project at `root`."""
    return surroundings.digest_software(import_path, root), read_stamps(list_kernelgate_files().values())

"""Notices saved files by polling, which also works on network file systems and in containers."""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..execution.ray.bundle import platform_files
from ..run import surroundings
from ..run.sources import is_our_console

_AN_EDITORS_OWN = re.compile(
    r".*\.sw[a-z]|.*~|\.#.*|#.*#|4913|.*___jb_\w+___|\.goutputstream.*|sed\w{6}|.*\.tmp(\..*)?"
)

_SECONDS_BETWEEN_LOOKS = 2

Stamp = tuple[int, int, int] | None


@dataclass(frozen=True)
class Snapshot:
    stamps: dict[Path, Stamp]
    # Of the Python files, so that an edit can be told from the rest of its file.
    texts: dict[Path, bytes]

    def saved_since(self, earlier: "Snapshot") -> set[Path]:
        return {path for path in self.stamps | earlier.stamps if self.stamps.get(path) != earlier.stamps.get(path)}

    def changed_since(self, earlier: "Snapshot") -> set[Path]:
        return {
            it for it in self.saved_since(earlier) if it not in self.texts or self.texts[it] != earlier.texts.get(it)
        }


class Saves:
    def __init__(self, listing: Callable[[], Iterable[Path]]) -> None:
        """Watch the files that `listing` gives. It is asked again only when a folder has changed."""
        self._listing = listing
        self._also: set[Path] = set()
        self._folders: dict[Path, Stamp] = {}
        self.now = Snapshot({}, {})
        self._list()

    def poll(self) -> set[Path]:
        """Bring `now` up to date, and give the files that have been saved since it last was."""
        before = self.now
        if _stamps(self._folders) != self._folders or _stamps(before.stamps) != before.stamps:
            self._list()
        return self.now.saved_since(before)

    def add(self, paths: Iterable[Path]) -> None:
        """Also watch files that cases load although git ignores them, as they are now."""
        new = {path for path in paths if path not in self.now.stamps}
        self._also |= new
        self.now.stamps.update(_stamps(new))

    def _list(self) -> None:
        # The folders first, so that a file which comes meanwhile is found the next time.
        self._folders = _stamps(self._folders)
        paths = [
            it
            for it in (*self._listing(), *self._also)
            if not _AN_EDITORS_OWN.fullmatch(it.name) and not is_our_console(it)
        ]
        folders = {path.parent for path in paths}
        # A new folder has no file yet.
        folders |= {it for folder in folders for it in folder.glob("[!._]*/") if it.is_dir()}
        self._folders = dict.fromkeys(folders) | self._folders
        stamps, texts = _stamps(paths), {}
        for path in (path for path in paths if path.suffix == ".py"):
            with suppress(OSError):
                is_known = stamps[path] == self.now.stamps.get(path) and path in self.now.texts
                texts[path] = self.now.texts[path] if is_known else path.read_bytes()
        self.now = Snapshot(stamps, texts)


class Installation:
    """Notices a change of kernelgate, of a package or of a program such as a compiler."""

    def __init__(self, root: Path) -> None:
        self._root, self._folders = root, surroundings.import_path()
        self._at_first = self._describe()
        self._looked = time.monotonic()

    def has_changed(self, at_once: bool = False) -> bool:
        """Look for a change. That is slow, so unless asked `at_once` it is done only every few seconds."""
        if not at_once and time.monotonic() - self._looked < _SECONDS_BETWEEN_LOOKS:
            return False
        self._looked = time.monotonic()
        return self._describe() != self._at_first

    def _describe(self) -> tuple[dict[str, str], dict[Path, Stamp]]:
        return surroundings.software(self._folders, self._root), _stamps(platform_files().values())


def _stamps(paths: Iterable[Path]) -> dict[Path, Stamp]:
    def stamp(path: Path) -> Stamp:
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_ctime_ns, status.st_size, status.st_ino

    return {path: stamp(path) for path in paths}

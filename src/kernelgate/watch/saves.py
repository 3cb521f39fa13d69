"""Notices saved files by polling, which also works on network file systems and in containers."""

import os
import re
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..execution.ray.bundle import platform_files

_AN_EDITORS_OWN = re.compile(
    r".*\.sw[a-z]|.*~|\.#.*|#.*#|4913|.*___jb_\w+___|\.goutputstream.*|sed\w{6}|.*\.tmp(\..*)?"
)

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
        self._ignored: set[Path] = set()
        self._installed = _stamps(
            [*{Path(sysconfig.get_path(it)) for it in ("purelib", "platlib")}, *platform_files().values()]
        )
        self._folders: dict[Path, Stamp] = {}
        self.now = Snapshot({}, {})
        self._list()

    def poll(self) -> set[Path]:
        """Bring `now` up to date, and give the files that have been saved since it last was."""
        before = self.now
        if _stamps(self._folders) != self._folders or _stamps(before.stamps) != before.stamps:
            self._list()
        return self.now.saved_since(before) - self._ignored

    def add(self, paths: Iterable[Path]) -> None:
        """Also watch files that cases load although git ignores them, as they are now."""
        new = {path for path in paths if path not in self.now.stamps}
        self._also |= new
        self.now.stamps.update(_stamps(new))

    def ignore(self, paths: Collection[Path]) -> None:
        self._ignored.update(paths)

    def is_ignored(self, path: Path) -> bool:
        return path in self._ignored

    @property
    def has_the_installation_changed(self) -> bool:
        return _stamps(self._installed) != self._installed

    def _list(self) -> None:
        # The folders first, so that a file which comes meanwhile is found the next time.
        self._folders = _stamps(self._folders)
        paths = [
            it
            for it in (*self._listing(), *self._also)
            if not _AN_EDITORS_OWN.fullmatch(it.name) and not _is_our_log(it)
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


def _stamps(paths: Iterable[Path]) -> dict[Path, Stamp]:
    def stamp(path: Path) -> Stamp:
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_ctime_ns, status.st_size, status.st_ino

    return {path: stamp(path) for path in paths}


def _is_our_log(path: Path) -> bool:
    with suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(stream.fileno())) for stream in (sys.stdout, sys.stderr))
    return False

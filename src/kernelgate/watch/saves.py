"""Notices which of a project's files have been saved.

watchfiles says when to look, and a comparison of snapshots says what has changed. Notifications alone would not do:
they arrive a moment after the save, and a network file system sends none for a save on another machine.
"""

import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..run.sources import is_redirected_output

_EDITOR_TEMPORARY_FILE = re.compile(
    r".*\.sw[a-z]|.*~|\.#.*|#.*#|4913|.*___jb_\w+___|\.goutputstream.*|sed\w{6}|.*\.tmp(\..*)?"
)
# How often the files are looked at although no notification has come.
_SECONDS_BETWEEN_SCANS = 2
# An editor saves in several steps. watchfiles waits until they pause for this long, but for no more than the second.
_QUIET_MS = 10
_DEBOUNCE_MS = 50


class FileStamp(NamedTuple):
    """The parts of a file's status that a save changes."""

    changed_ns: int
    size: int
    inode: int


@dataclass(frozen=True)
class Snapshot:
    """The state of the watched files at one moment."""

    # None for a file that does not exist.
    stamps: dict[Path, FileStamp | None]
    # The contents of the Python files, so that an edit can be told from the rest of its file.
    texts: dict[Path, bytes]

    def find_saved_since(self, earlier: "Snapshot") -> set[Path]:
        """Return the files that were written, created or deleted between the `earlier` snapshot and this one."""
        return {path for path in self.stamps | earlier.stamps if self.stamps.get(path) != earlier.stamps.get(path)}

    def find_changed_since(self, earlier: "Snapshot") -> set[Path]:
        """Return the files saved since the `earlier` snapshot, other than Python files whose text is the same again."""
        saved = self.find_saved_since(earlier)
        return {path for path in saved if path not in self.texts or self.texts[path] != earlier.texts.get(path)}


class SaveMonitor:
    """Keeps a snapshot of the files that `list_files` returns, and says which of them were saved. `scan` starts it."""

    def __init__(self, list_files: Callable[[], Iterable[Path]]) -> None:
        self._list_files = list_files
        self._extra_files: set[Path] = set()
        self._notifier = _FolderNotifier(lambda path: path in self.snapshot.stamps)
        self._last_looked = 0.0
        self.snapshot = Snapshot({}, {})

    def scan(self) -> set[Path]:
        """List the files anew, update `snapshot`, and return the files that were saved since its last update."""
        # Cleared first, so that a save during the scan leads to another.
        self._notifier.has_fired.clear()
        self._last_looked = time.monotonic()
        earlier = self.snapshot
        paths = [path for path in (*self._list_files(), *self._extra_files) if not _is_noise(path)]
        self._notifier.watch({path.parent for path in paths})
        self.snapshot = _take_snapshot(paths, earlier)
        return self.snapshot.find_saved_since(earlier)

    def poll(self, must_be_current: bool) -> set[Path]:
        """Return the set of watched files that were saved since the last scan, cheaply if there is no sign of a save.

        A sign is a file system notification, or a known file's changed time or size. Those are compared every few
        seconds, or at once with `must_be_current`, so that a save whose notification is still under way counts.
        """
        if self._notifier.has_fired.is_set():
            return self.scan()
        if must_be_current or time.monotonic() - self._last_looked > _SECONDS_BETWEEN_SCANS:
            self._last_looked = time.monotonic()
            if read_stamps(self.snapshot.stamps) != self.snapshot.stamps:
                return self.scan()
        return set()

    def wait(self) -> set[Path]:
        """Wait for a file to change, for a few seconds at most, and return the files saved since the last scan."""
        self._notifier.has_fired.wait(_SECONDS_BETWEEN_SCANS)
        return self.scan()

    def add_files(self, paths: Iterable[Path]) -> None:
        """Also watch these files, which cases load although git ignores them. Only later writes count as saves."""
        new_paths = {path for path in paths if path not in self.snapshot.stamps and not _is_noise(path)}
        self._extra_files |= new_paths
        self.snapshot.stamps.update(read_stamps(new_paths))
        self._notifier.watch({path.parent for path in self.snapshot.stamps})

    def close(self) -> None:
        """Stop listening for notifications."""
        self._notifier.stop()


class _FolderNotifier:
    """Runs watchfiles in a thread, and sets `has_fired` when a watched file changes or a new file appears."""

    def __init__(self, is_watched: Callable[[Path], bool]) -> None:
        self._is_watched = is_watched
        self.has_fired = threading.Event()
        self._folders: set[Path] = set()
        self._should_stop = threading.Event()
        self._thread: threading.Thread | None = None

    def watch(self, folders: set[Path]) -> None:
        """Listen to the files directly in `folders`, in place of any earlier folders.

        Subfolders are left out, since an environment or a build folder may have more than the system can watch.
        """
        folders = {folder for folder in folders if folder.is_dir()}
        if folders == self._folders:
            return
        self.stop()
        self._folders = folders
        self._thread = threading.Thread(target=self._listen, args=(folders,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the listening thread, if there is one, and wait for it."""
        if self._thread:
            self._should_stop.set()
            self._thread.join()
            self._should_stop.clear()
            self._thread = None

    def _listen(self, folders: set[Path]) -> None:
        """Run in a thread until `stop` is called, and set the event `has_fired` on each likely save in `folders`."""
        import watchfiles

        def may_be_a_save(change: watchfiles.Change, name: str) -> bool:
            """Return whether a change is to a watched file, or creates a file that may need watching."""
            path = Path(name)
            return self._is_watched(path) or (change == watchfiles.Change.added and not _is_noise(path))

        changes = watchfiles.watch(
            *folders,
            watch_filter=may_be_a_save,
            recursive=False,
            step=_QUIET_MS,
            debounce=_DEBOUNCE_MS,
            stop_event=self._should_stop,
            ignore_permission_denied=True,
        )
        # A folder may vanish, or the system may run out of watches. The periodic scan then still finds each save.
        with suppress(OSError, RuntimeError):
            for _ in changes:
                self.has_fired.set()


def read_stamps(paths: Iterable[Path]) -> dict[Path, FileStamp | None]:
    """Return each file's change time, size and inode, or None for a file that does not exist."""
    stamps: dict[Path, FileStamp | None] = {}
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            stamps[path] = None
        else:
            stamps[path] = FileStamp(status.st_ctime_ns, status.st_size, status.st_ino)
    return stamps


def _take_snapshot(paths: list[Path], earlier: Snapshot) -> Snapshot:
    """Return the present state of the files. A Python file is read only if it was saved since `earlier`."""
    stamps = read_stamps(paths)
    texts = {}
    for path in paths:
        if path in earlier.texts and stamps[path] == earlier.stamps.get(path):
            texts[path] = earlier.texts[path]
        elif path.suffix == ".py":
            with suppress(OSError):
                texts[path] = path.read_bytes()
    return Snapshot(stamps, texts)


def _is_noise(path: Path) -> bool:
    """Return whether writing a file is no save: it is an editor's temporary file, or the watch's redirected output."""
    return bool(_EDITOR_TEMPORARY_FILE.fullmatch(path.name)) or is_redirected_output(path)

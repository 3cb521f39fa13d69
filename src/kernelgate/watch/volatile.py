"""Tracks data files that change in round after round, as a file that the cases themselves write does.

If every save of such a file ended the round, no round would ever finish. So after a few rounds the file is volatile:
it no longer ends a round, and is compared when the round has finished.
"""

import os
from collections import Counter
from pathlib import Path

from ..run.sources import file_digest

# A data file becomes volatile once it has ended more rounds in a row than this.
_MAX_INTERRUPTIONS = 2
# Equal to the digest of no file.
_CHANGED = ""


class VolatileFiles:
    """Decides which saves end a round. Python files and the manifest always do, and so do data files at first."""

    def __init__(self, manifest: Path) -> None:
        self._manifest = manifest
        self._interruptions: Counter[Path] = Counter()
        # Each volatile file's digest as the round began.
        self._digests: dict[Path, str] = {}

    def begin_round(self) -> None:
        """Remember the contents of the files that keep being rewritten, such as logs, as a pass of checks begins."""
        self._digests = {path: file_digest(path) for path in self._digests}

    def reset_interruptions(self) -> None:
        """Forget how many passes of checks in a row each file has interrupted. Call it when a pass has finished."""
        self._interruptions.clear()

    def select_interrupting(self, saved: set[Path]) -> set[Path]:
        """Return those of the `saved` files for which `kernelgate watch` must abandon its checks and start again.

        Interruptions are counted for each file other than Python sources and the manifest. One that causes too many in
        a row, such as a log, is left out from then on, and only its contents are tracked.
        """
        for path in saved & self._digests.keys():
            # A file is empty for a moment even when it is written again with the same contents.
            if file_digest(path) not in (self._digests[path], file_digest(Path(os.devnull))):
                self._digests[path] = _CHANGED  # it stays so even if it is changed back
        interrupting = saved - self._digests.keys()
        for path in interrupting:
            if path.suffix != ".py" and path != self._manifest:
                self._interruptions[path] += 1
            if self._interruptions[path] > _MAX_INTERRUPTIONS:
                self._digests[path] = _CHANGED  # its digest is taken as the next round begins
        return interrupting

    def find_changed(self) -> set[Path]:
        """Return the often rewritten files, such as logs, whose contents have changed since this pass began."""
        return {path for path, digest in self._digests.items() if file_digest(path) != digest}

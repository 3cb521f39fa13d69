"""Ends the processes and removes the folders that a run made, however the run ends.

A small helper process does it, since a driver that gets SIGKILL can do nothing. The helper runs this file on its own,
so the file uses only the standard library.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path

_MOST_SWEEPS = 100


class Janitor:
    """Cleans up when it is closed, or when this process dies."""

    def __init__(self) -> None:
        self._helper = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def end_later(self, session: int) -> None:
        """Take charge of a process that leads a session, and of all that it starts."""
        self._tell("end", session)

    def end_now(self, session: int) -> None:
        """End a session and forget it, since another process may be given its id."""
        _end_sessions([session])
        self._tell("forget", session)

    def remove_later(self, folder: str) -> None:
        self._tell("remove", folder)

    def close(self) -> None:
        self._tell("clean up")  # a fork may hold the pipe open, so closing it is not enough
        self._helper.communicate()

    def _tell(self, *words: str | int) -> None:
        assert self._helper.stdin
        with contextlib.suppress(OSError, ValueError):  # a run does not fail for want of its janitor
            self._helper.stdin.write(f"{json.dumps(words)}\n".encode())


def members(sessions: Collection[int]) -> dict[int, str]:
    """The name of each living process in these sessions, by its id."""
    found: dict[int, str] = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if os.getsid(pid) in sessions:  # far cheaper than reading every process's file
                name, _, rest = Path(f"/proc/{pid}/stat").read_text(errors="replace").partition("(")[2].rpartition(")")
                found |= {} if rest.startswith(" Z") else {pid: name}
    return found


def _end_sessions(sessions: Collection[int]) -> None:
    """Kill every process in these sessions. Ray and ninja put their children in groups of their own."""
    for _ in range(_MOST_SWEEPS):
        if not (living := members(sessions)):
            return
        for pid in living:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def _clean_up_at_the_end() -> None:
    sessions, folders = set(), []
    for line in sys.stdin:
        match json.loads(line):
            case ["end", session]:
                sessions.add(session)
            case ["forget", session]:
                sessions.discard(session)
            case ["remove", folder]:
                folders.append(folder)
            case _:
                break
    _end_sessions(sessions)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clean_up_at_the_end()

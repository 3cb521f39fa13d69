"""Kills the processes and removes the folders that a run made, however the run ends.

A small helper process does the cleaning, since a driver that gets SIGKILL can do nothing. The helper runs this file as
a script, so the file imports only psutil and the standard library.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path

import psutil

_MAX_KILL_PASSES = 100
# The helper is isolated from the project's environment, so it is told where psutil is. On a cluster's node that may be
# the copy that Ray bundles.
_HELPER_PROGRAM = "import runpy, sys; sys.path.append(sys.argv[1]); runpy.run_path(sys.argv[2], run_name='__main__')"


class Janitor:
    """A helper process that kills sessions and removes folders when it is closed, or when this process dies."""

    def __init__(self) -> None:
        """Start the helper process."""
        psutil_folder = Path(psutil.__file__).parents[1]
        self._helper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _HELPER_PROGRAM, psutil_folder, __file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def kill_session_later(self, session: int) -> None:
        """Have every process of a session killed at clean-up. `session` is the process id of the session's leader."""
        self._send("kill", session)

    def kill_session_now(self, session: int) -> None:
        """Kill every process of a session now, and unregister the session, since its id may be reused."""
        _kill_sessions([session])
        self._send("forget", session)

    def remove_later(self, folder: str) -> None:
        """Have a folder removed at clean-up."""
        self._send("remove", folder)

    def close(self) -> None:
        """Kill the registered sessions, remove the registered folders, and wait for the helper to exit."""
        self._send("clean up")  # a fork may hold the pipe open, so closing it is not enough
        self._helper.communicate()

    def _send(self, *command: str | int) -> None:
        """Send a command to the helper process. Errors are ignored, so that a dead helper does not fail the run."""
        assert self._helper.stdin
        with contextlib.suppress(OSError, ValueError):
            self._helper.stdin.write(f"{json.dumps(command)}\n".encode())


def find_session_processes(sessions: Collection[int]) -> list[psutil.Process]:
    """Return the processes that belong to these sessions, without zombies."""
    processes = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) in sessions:  # far cheaper than having psutil inspect every process
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    processes.append(process)
    return processes


def _kill_sessions(sessions: Collection[int]) -> None:
    """Kill every process in these sessions. A group would not do: Ray and ninja give their children new groups."""
    for _ in range(_MAX_KILL_PASSES):
        processes = find_session_processes(sessions)
        if not processes:
            return
        for process in processes:
            with contextlib.suppress(OSError, psutil.Error):
                process.kill()
        time.sleep(0.01)


def _run_helper() -> None:
    """Read a `Janitor`'s commands from stdin until it closes or dies, then kill the sessions and remove the folders."""
    sessions, folders = set(), []
    for line in sys.stdin:
        match json.loads(line):
            case ["kill", session]:
                sessions.add(session)
            case ["forget", session]:
                sessions.discard(session)
            case ["remove", folder]:
                folders.append(folder)
            case _:
                break
    _kill_sessions(sessions)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _run_helper()

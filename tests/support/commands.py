"""Runs the real `kernelgate` command, and reads what it wrote."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

from support.paths import REPOSITORY

COMMAND = [sys.executable, "-P", "-m", "kernelgate"]

HAS_A_GPU = Path("/dev/nvidiactl").exists()
needs_gpu = pytest.mark.skipif(not HAS_A_GPU, reason="needs a GPU")


def environment(**extra):
    """Return the environment variables for a command under test, without those that would change its behaviour.

    Compiling for a target takes seconds, so it is off unless `extra` asks for it.
    """
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "TRITON_INTERPRET", "GITHUB_ACTIONS", "PYTEST_XDIST", "KERNELGATE_"))
    }
    path = os.pathsep.join(filter(None, [str(REPOSITORY / "src"), os.getenv("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path, "KERNELGATE_TARGET": "none"} | extra


def run_kernelgate(*arguments):
    """Run a command that needs no project, and return the completed process."""
    return subprocess.run([*COMMAND, *map(str, arguments)], env=environment(), capture_output=True, text=True)


@dataclass
class Finished:
    """A command that has ended: its exit code, what it printed, and its output folder."""

    code: int
    stdout: str
    stderr: str
    out: Path

    @cached_property
    def run(self):
        """The content of the command's run.json."""
        assert (self.out / "run.json").exists(), self
        return json.loads((self.out / "run.json").read_text())

    def results(self, op, kind=None):
        """Return an operator's results from run.json, of every kind of case unless `kind` names one."""
        return [result for result in self.run["results"] if result["op"] == op and kind in (None, result["kind"])]

    def result(self, op, kind=None):
        """Return an operator's result from run.json, and fail unless there is exactly one."""
        [only] = self.results(op, kind)
        return only

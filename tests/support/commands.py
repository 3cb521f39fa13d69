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
        and name != "COLUMNS"  # which pytest-xdist's workers inherit from readline, and which would wrap the output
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

    def assert_outcome(self, code, **causes):
        """Assert the exit code and its causes. Any failure gives a non-zero code, so such a code needs a cause.

        A cause that is None is ignored. All but `error` are read from run.json:

        - `reason`: the typed reason of a result.
        - `gap`: the cause of one of the run's gaps.
        - `fault`, `check`: the kind and the check of a failed finding, in a case that keeps the run from passing.
          The check of one of the project's own tests is that test's name.
        - `regressed`, `undecided`: a metric whose comparison has that verdict, in such a case.
        - `error`: words on stderr, for a command that stops before it has judged anything.
        """
        causes = {name: value for name, value in causes.items() if value is not None}
        if code != 0 and not causes:
            raise ValueError(f"say why the exit code must be {code}: any failure could give it")
        assert self.code == code, self.stdout + self.stderr
        for name, expected in causes.items():
            assert expected in self._found(name), self.stdout + self.stderr

    def _found(self, cause):
        """Return what the command gave for one of `assert_outcome`'s causes."""
        if cause == "error":
            return self.stderr
        results = self.run["results"]
        bad = [result for result in results if result["verdict"] in ("failed", "regressed", "error", "undecided")]
        failures = [found for result in bad for found in result.get("findings", []) if found["verdict"] == "failed"]
        comparisons = [comparison for result in bad for comparison in result.get("comparisons", [])]
        if cause in ("regressed", "undecided"):
            return {comparison["metric"] for comparison in comparisons if comparison["verdict"] == cause}
        return {
            "reason": {result.get("reason") for result in results},
            "gap": {gap["cause"] for gap in self.run.get("gaps", [])},
            "fault": {finding.get("kind") for finding in failures},
            "check": {finding["check"] for finding in failures},
        }[cause]

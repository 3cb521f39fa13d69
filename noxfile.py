"""Thin calls of kernelgate's commands. They run in the current environment and install nothing."""

import os
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["correctness", "perf"]
nox.options.stop_on_first_error = True

# This checkout's kernelgate, whether or not it is installed.
SOURCE = {"PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent / "src"), os.getenv("PYTHONPATH")]))}


def python(session: nox.Session, *arguments: str) -> None:
    # After Ctrl-C, nox would kill the command in half a second, before it has written its report.
    session.run(sys.executable, *arguments, env=SOURCE, interrupt_timeout=10)


@nox.session
def correctness(session: nox.Session) -> None:
    """Run the correctness grids."""
    python(session, "-m", "kernelgate", "correctness", *session.posargs)


@nox.session
def perf(session: nox.Session) -> None:
    """Measure speed and memory against the stored baseline."""
    python(session, "-m", "kernelgate", "perf", *session.posargs)


@nox.session
def gate(session: nox.Session) -> None:
    """Check a change against its merge base: nox -s gate -- --base REF"""
    python(session, "-m", "kernelgate", "gate", *session.posargs)


@nox.session
def bisect(session: nox.Session) -> None:
    """Find the commit that broke or slowed a case: nox -s bisect -- --good REF --case ID"""
    python(session, "-m", "kernelgate", "bisect", *session.posargs)


@nox.session
def watch(session: nox.Session) -> None:
    """Check again whatever each saved change affects."""
    python(session, "-m", "kernelgate", "watch", *session.posargs)


@nox.session
def calibrate(session: nox.Session) -> None:
    """Measure the gate's false alarms and sensitivity on this hardware."""
    python(session, "-m", "kernelgate", "calibrate", *session.posargs)


@nox.session
def explore(session: nox.Session) -> None:
    """Look for failing cases that the manifest lacks."""
    python(session, "-m", "kernelgate", "explore", *session.posargs)


@nox.session
def mutate(session: nox.Session) -> None:
    """Plant faults in the kernels, and see which the cases catch."""
    python(session, "-m", "kernelgate", "mutate", *session.posargs)


@nox.session
def dashboard(session: nox.Session) -> None:
    """Build the history site from the stored runs."""
    python(session, "-m", "kernelgate", "dashboard", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run kernelgate's own tests."""
    in_parallel = ["--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder"]
    python(session, "-m", "pytest", *in_parallel, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    python(session, "-m", "ruff", "check", ".")
    python(session, "-m", "ruff", "format", "--check", ".")
    python(session, "-m", "mypy")
    python(session, "-c", "from importlinter.cli import lint_imports_command; lint_imports_command()")

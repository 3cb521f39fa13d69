"""Thin calls of kernelgate's commands. They run in the current environment and install nothing."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["correctness", "perf"]
nox.options.stop_on_first_error = True

ROOT = Path(__file__).parent
PYTEST = ["-m", "pytest", "--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder"]


def python(session: nox.Session, *arguments: str, libraries: Sequence[Path] = ()) -> None:
    """Run Python with this checkout's kernelgate, installed or not, and with `libraries` ahead of what is installed."""
    path = [ROOT / "src", *libraries, os.getenv("PYTHONPATH")]
    variables = {"PYTHONPATH": os.pathsep.join(str(folder) for folder in path if folder)}
    # After Ctrl-C, nox would kill the command in half a second, before it has written its report.
    session.run(sys.executable, *arguments, env=variables, interrupt_timeout=10)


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
    python(session, *PYTEST, *session.posargs)


@nox.session
@nox.parametrize("releases", ["oldest", "newest"], ids=["oldest", "newest"])
def versions(session: nox.Session, releases: str) -> None:
    """Run a quick part of the tests, or those named, with other releases of torch, Triton, Ray and pytest."""
    lines = (ROOT / "ci" / "versions" / f"{releases}.txt").read_text().splitlines()
    libraries = [ROOT / ".tools" / line.replace("==", "-") for line in lines if not line.startswith("#")]
    for folder in libraries:
        if not folder.is_dir():
            session.error(f"{folder} is missing; .ci/run installs it")
    # Where the environment forbids bytecode, each worker would spend seconds on compiling torch.
    imports = "import pytest, ray, torch._dynamo, torch._inductor.compile_fx, triton.runtime.interpreter"
    python(session, "-c", f"import sys; sys.dont_write_bytecode = False; {imports}", libraries=libraries)
    python(session, *PYTEST, *(session.posargs or ["@ci/versions/tests.txt"]), libraries=libraries)


@nox.session
def newer_python(session: nox.Session) -> None:
    """Run with Python 3.12 the tests of the line watcher, which works in another way there."""
    interpreter = ROOT / ".tools" / "python-3.12" / "bin" / "python"
    if not interpreter.exists():
        session.skip(f"{interpreter} is missing; .ci/run installs it with micromamba")
    # That Python has only pytest, so the project's conftest and settings cannot be used.
    arguments = ["--noconftest", "--config-file", os.devnull, f"--rootdir={ROOT}", "tests/harness/test_tracing.py"]
    session.run(interpreter, "-m", "pytest", *arguments, env={"PYTHONPATH": str(ROOT / "src")})


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    python(session, "-m", "ruff", "check", ".")
    python(session, "-m", "ruff", "format", "--check", ".")
    python(session, "-m", "mypy")
    python(session, "-c", "from importlinter.cli import lint_imports_command; lint_imports_command()")

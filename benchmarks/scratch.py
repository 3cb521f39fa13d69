"""A committed copy of this checkout to plant changes in, and timed nox sessions in it.

With BENCHMARK_VERBOSE set, the sessions' output is shown as it comes.
"""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Session:
    code: int
    seconds: float
    # When each line of output came, in seconds from the start.
    lines: list[tuple[float, str]]
    driver_megabytes: float
    run: dict[str, Any]


@contextmanager
def scratch_copy() -> Iterator[Path]:
    """Without the stored baselines."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "project")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "baselines", "__pycache__"))
        subprocess.run(["git", "init", "-q", "-b", "main"], cwd=copy, check=True)
        (copy / ".gitignore").write_text("__pycache__/\n")
        commit(copy)
        compileall.compile_dir(copy / "src", quiet=1, workers=0)  # as an installed kernelgate would be
        yield copy


def commit(copy: Path) -> None:
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]
    for arguments in (["add", "-A"], ["commit", "-q", "-m", "Copy"]):
        subprocess.run(["git", *identity, *arguments], cwd=copy, check=True)


def edit(path: Path, old: str, new: str) -> None:
    text = path.read_text()
    if old not in text:
        raise SystemExit(f"{path.name} no longer has {old!r}; update this benchmark")
    path.write_text(text.replace(old, new))


def nox(folder: Path, name: str, *arguments: str, **variables: str) -> Session:
    command = [sys.executable, "-m", "nox", "-s", name, "--", *arguments]
    started, lines, megabytes = time.monotonic(), [], 0.0
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | variables
    ) as process:
        for line in process.stdout or []:
            lines.append((time.monotonic() - started, line.rstrip()))
            if "BENCHMARK_VERBOSE" in os.environ:
                print(f"  {lines[-1][0]:5.1f} s  {lines[-1][1]}", file=sys.stderr)
            with suppress(psutil.Error, IndexError, OSError):
                megabytes = max(megabytes, peak_megabytes(psutil.Process(process.pid).children()[0].pid))
    out = Path(arguments[arguments.index("--out") + 1]) if "--out" in arguments else folder / ".kernelgate" / name
    report = out / "run.json"
    if not report.exists():
        raise SystemExit("\n".join(line for _, line in lines))
    return Session(process.returncode, time.monotonic() - started, lines, megabytes, json.loads(report.read_text()))


def peak_megabytes(pid: int) -> float:
    _, _, after = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")
    return int(after.split()[0]) * 1024 / 1e6

"""A run that is cancelled as CI does it: by a signal to its whole process group."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from support.commands import COMMAND, environment
from support.projects import SampleProject, sample_entry

HANGS = """
import pathlib, subprocess, time
from doubling import *

def hangs(x):
    subprocess.Popen(["sleep", "600"], process_group={group})
    pathlib.Path({marker!r}).touch()
    time.sleep(600)
"""
# Adopts the orphans below it and never reaps them, like the PID 1 of many containers.
NEGLECTFUL_PARENT = """
import ctypes, subprocess, sys, time
ctypes.CDLL(None).prctl(36, 1)
command = subprocess.Popen(sys.argv[1:], start_new_session=True, stdout=subprocess.DEVNULL)
print(command.pid, flush=True)
print(command.wait(), flush=True)
time.sleep(600)
"""


def living(process):
    found = []
    for each in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [each] if each.status() != psutil.STATUS_ZOMBIE else []
    return found


def within(seconds, condition):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize(
    ("ending", "moment", "flags"),
    [
        (signal.SIGTERM, "in a kernel", []),
        (signal.SIGHUP, "in a kernel", []),
        (signal.SIGKILL, "in a kernel", []),
        (signal.SIGINT, "while Ray starts", []),
        (signal.SIGINT, "in a kernel", ["--workers", "0"]),
    ],
)
def test_a_cancelled_gate_reports_and_leaves_nothing(tmp_path, ending, moment, flags):
    project, marker = SampleProject(tmp_path / "project"), tmp_path / "running"
    entries = (sample_entry(name, name, module="hanging", correctness="grid.n = 9") for name in ("double", "hangs"))
    project.write("suites/manifest.toml", "".join(entries))
    project.write("hanging.py", HANGS.format(marker=str(marker), group=None if flags else 0))
    project.commit()
    command = [*COMMAND, "gate", "--base", "HEAD", "--device", "cpu", *(flags or ["--workers", "1"])]
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        variables = environment(TMPDIR=scratch, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "inductor"))
        parent = psutil.Popen(
            [sys.executable, "-c", NEGLECTFUL_PARENT, *command], cwd=project.root, env=variables, stdout=subprocess.PIPE
        )
        try:
            group = int(parent.stdout.readline())
            has_begun = marker.exists if moment == "in a kernel" else lambda: any(Path(scratch).glob("kg-*/session_*"))
            assert within(120, has_begun)
            signalled = time.monotonic()
            for _ in range(2):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group, ending)
                time.sleep(0.05)
            code, seconds = int(parent.stdout.readline()), time.monotonic() - signalled
            assert within(3, lambda: not living(parent)), [each.cmdline() for each in living(parent)]
        finally:
            for each in [*living(parent), parent]:
                each.kill()
            parent.communicate()
        assert list(Path(scratch).glob("kg-*" if ending == signal.SIGKILL else "*")) == []
    assert project.git("status", "--porcelain") == ""
    if ending != signal.SIGKILL:
        run = json.loads((project.root / ".kernelgate/gate/run.json").read_text())
        assert (code, run["verdict"], seconds < 5) == (130, "undecided", True)
        first = "passed" if moment == "in a kernel" else "skipped"
        assert [each["verdict"] for each in run["results"]] == [first, "skipped"]


def test_no_call_after_the_shutdown_starts_another_ray():
    """`ray.init` is replaced before the call, so that none can start here either."""
    program = """
from kernelgate.execution.ray.start import connect_to_ray
with connect_to_ray(None):
    import ray
    answer = ray.put(1)
ray.init = lambda *args, **kwargs: print("it would have started")
try:
    ray.wait([answer])
except Exception as error:
    print(type(error).__name__)
"""
    variables = environment(RAY_ENABLE_AUTO_CONNECT="1")
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert done.stdout == "RaySystemError\n", done


SWALLOWED = """
import signal, time
from unittest.mock import patch
from kernelgate import interruption

class Finalised:
    def __del__(self): signal.raise_signal(signal.SIGTERM)

interruption.install_handlers()
try:
    with patch.object(signal, "signal"): Finalised()
    time.sleep(30)
except KeyboardInterrupt:
    time.sleep(1.2)
    print("reported")
"""


def test_a_signal_that_python_swallows_interrupts_all_the_same_and_only_once():
    done = subprocess.run([sys.executable, "-c", SWALLOWED], env=environment(), capture_output=True, text=True)
    assert done.stdout == "reported\n", done

"""Kills workers, actors and a node under a run, in a seeded order, and sets its verdicts beside a calm run's."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from .loopback import Loopback

_WAITING = Path(__file__).with_name("waiting.py")
_MANIFEST = """
[ops.waiting]
kernel = "waiting:kernel"
reference = "waiting:reference"
inputs = "waiting:inputs"
[[ops.waiting.correctness]]
grid = {{ n = {numbers}, seconds = {seconds}, faulty = {faulty} }}
"""


def write_project(folder: Path, cases: int, seconds: float, faulty: bool = False) -> None:
    (folder / "suites").mkdir(parents=True, exist_ok=True)
    shutil.copy(_WAITING, folder)
    manifest = _MANIFEST.format(numbers=list(range(cases)), seconds=seconds, faulty=json.dumps(faulty))
    (folder / "suites/manifest.toml").write_text(manifest)


def start(folder: Path, cluster: Loopback, *arguments: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "kernelgate", "correctness", "--quick", "--device", "cpu", "--gpu", "H100"]
    variables = os.environ | cluster.variables
    return subprocess.Popen([*command, *arguments], cwd=folder, env=variables, stdout=subprocess.DEVNULL)


def await_results(folder: Path, command: subprocess.Popen[bytes], count: int) -> None:
    journal = folder / ".kernelgate/correctness/journal.jsonl"
    while command.poll() is None and not (journal.exists() and journal.read_bytes().count(b"\n") > count):
        time.sleep(0.02)


def finish(folder: Path, command: subprocess.Popen[bytes]) -> Any:
    command.wait()
    return json.loads((folder / ".kernelgate/correctness/run.json").read_text())


def verdicts(run: Any) -> list[tuple[str, str]]:
    return [(result["id"], result["verdict"]) for result in run["results"]]


def under_fire(folder: Path, cluster: Loopback, cases: int, blows: list[str], node: int, seed: int) -> Any:
    """A blow is "worker", "actor" or "node". They are spread evenly over the first two thirds of the run."""
    rng, command = random.Random(seed), start(folder, cluster)
    for number, blow in enumerate(rng.sample(blows, len(blows)), start=1):
        await_results(folder, command, cases * 2 * number // (3 * len(blows)))
        if blow == "node":
            cluster.kill(node)
        elif victims := cluster.processes("ray::DeviceActor") if blow == "actor" else _workers(cluster):
            with suppress(psutil.Error):
                rng.choice(victims).kill()
    return finish(folder, command)


def _workers(cluster: Loopback) -> list[psutil.Process]:
    """Not the processes that fork and watch them."""
    family = cluster.processes("kernelgate.worker")
    parents = set()
    for process in family:
        with suppress(psutil.Error):
            parents.add(process.ppid())
    return [process for process in family if process.pid not in parents]

"""python -m benchmarks.cluster [chaos] [speedup] [scale], and on a GPU, [suite]"""

import os
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from subprocess import TimeoutExpired, run

from ..scratch import ROOT, nox, peak_megabytes
from .chaos import finish, start, under_fire, verdicts, write_project
from .loopback import Loopback, loopback_cluster


def chaos(folder: Path, cluster: Loopback) -> None:
    cases = 200
    write_project(folder, cases, seconds=0.2, faulty=True)
    calm = finish(folder, start(folder, cluster))
    for seed in range(3):
        blows = ["worker"] * 6 + ["actor"] * 3 + ["node"]
        stormy = under_fire(folder, cluster, cases, blows, cluster.add("H100", cpus=2), seed)
        same = verdicts(stormy) == verdicts(calm)
        print(f"seed {seed}: {'the same' if same else 'OTHER'} verdicts for {len(stormy['results'])} cases")


def speedup(folder: Path, cluster: Loopback) -> None:
    """A short run is taken from a long one, which leaves out what it takes to start."""
    workers, seconds, spans = 16, 1.0, {}
    for cases in (80, 720):
        write_project(folder, cases, seconds)
        timeline = finish(folder, start(folder, cluster, "--workers", str(workers)))["timeline"]
        checking = [span for span in timeline if span["activity"] == "checking"]
        spans[cases] = max(span["end"] for span in checking) - min(span["start"] for span in checking)
    ideal = (720 - 80) * seconds / workers
    print(f"{workers} workers reach {ideal / (spans[720] - spans[80]):.0%} of the ideal speed-up")


def scale(folder: Path, cluster: Loopback) -> None:
    for cases in (2_000, 20_000):
        write_project(folder, cases, seconds=0)
        began, megabytes = time.monotonic(), 0.0
        command = start(folder, cluster, "--workers", "1")
        while command.poll() is None:
            with suppress(OSError, IndexError):
                megabytes = max(megabytes, peak_megabytes(command.pid))
            time.sleep(0.1)
        seconds, result = time.monotonic() - began, finish(folder, command)
        checking = sum(span["end"] - span["start"] for span in result["timeline"] if span["activity"] == "checking")
        overhead = (checking - sum(each["seconds"] for each in result["results"])) / cases
        print(f"{cases:,} cases: {seconds:.0f} s, {overhead * 1e3:.1f} ms of overhead a case, {megabytes:.0f} MB")


def suite() -> None:
    """The plain process is stopped once it has taken four times as long, as it would hold the GPU for many minutes."""
    with tempfile.TemporaryDirectory() as caches:
        fanned = nox(ROOT, "correctness", TRITON_CACHE_DIR=f"{caches}/fanned")
        cases = len(fanned.run["results"])
        print(f"nox -s correctness: {fanned.run['verdict']} for {cases} cases in {fanned.seconds:.0f} s", flush=True)
        if fanned.code:
            raise SystemExit(fanned.code)
        plain = [sys.executable, "-m", "pytest", "-vv", "suites/test_correctness.py"]
        variables = os.environ | {"TRITON_CACHE_DIR": f"{caches}/plain", "PYTHONUNBUFFERED": "1"}
        began, log = time.monotonic(), Path(caches, "log")
        with log.open("w") as output, suppress(TimeoutExpired):
            run(plain, cwd=ROOT, env=variables, stdout=output, timeout=4 * fanned.seconds)
        done = Counter(re.findall(r" (PASSED|FAILED|SKIPPED|ERROR) ", log.read_text()))
        print(f"one pytest process, after {time.monotonic() - began:.0f} s: {dict(done)}")


def main(parts: list[str]) -> None:
    if "suite" in parts:
        suite()
    if wanted := [part for part in (chaos, speedup, scale) if part.__name__ in parts or not parts]:
        with loopback_cluster() as cluster:
            for _ in range(2):
                cluster.add("H100", cpus=2)
            for part in wanted:
                with tempfile.TemporaryDirectory() as folder:
                    part(Path(folder), cluster)


if __name__ == "__main__":
    main(sys.argv[1:])

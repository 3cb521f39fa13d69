"""A made-up store with planted steps, drift, failures and flakiness, for tests and benchmarks."""

import datetime
import hashlib
import random
from pathlib import Path

from kernelgate.records.measurement import Measurement, Summary
from kernelgate.records.result import Finding, Result, Verdict
from kernelgate.records.run import RUN_FORMAT, Environment, Run
from kernelgate.store.runs import write_run

NOISE, STEP = 0.01, 0.05


def commit(index: int) -> str:
    return hashlib.sha1(str(index).encode()).hexdigest()


def timed(op: str, size: int, microseconds: float) -> Result:
    times = Summary(microseconds * 0.99, microseconds, microseconds * 1.01, microseconds)
    metrics = Measurement(
        {"device_us": times, "wall_us": times, "peak_bytes": Summary.exactly(size << 10)}, [microseconds] * 32
    )
    return Result(
        f"{op}/n:{size}/forward", "perf", op, {"n": size}, "H100", "unchanged", "", "forward", "n", measurement=metrics
    )


def checked(op: str, size: int, verdict: Verdict) -> Result:
    message = "wrong values: output is off" if verdict == "failed" else ""
    findings = [Finding("accuracy", "passed", tensor="output", error=9.0 if message else 0.2, limit=1.0)]
    return Result(f"{op}/n:{size}", "correctness", op, {"n": size}, "H100", verdict, message, findings=findings)


def run(index: int, results: list[Result], triton: str = "3.6.0", subject: str = "") -> Run:
    started = datetime.datetime(2026, 1, 1) + datetime.timedelta(hours=6 * index)
    return Run(
        format=RUN_FORMAT,
        command="perf",
        verdict="pass",
        reasons=[],
        notes=[],
        commit=commit(index),
        subject=subject or f"Change {index}",
        dirty=False,
        base=None,
        started=f"{started.isoformat()}Z",
        seconds=1,
        seed=0,
        environment=Environment("cuda", "H100", "cupti", versions={"triton": triton}),
        results=results,
    )


def write(store: Path, runs: int, cases: int) -> dict[str, int]:
    """Every other case gets one step. Returns the run at which each does."""
    rng = random.Random(0)
    names = [(f"op{index // 20}", 128 * (index % 20 + 1)) for index in range(cases)]
    steps = {name: rng.randrange(3, runs - 3) for name in names[::2]}
    for index in range(runs):
        levels = {name: name[1] / 10 * (1 + STEP * (index >= steps.get(name, runs))) for name in names}
        results = [timed(*name, round(rng.gauss(level, level * NOISE), 3)) for name, level in levels.items()]
        write_run(store / f"{index}.json", run(index, results))
    return {timed(*name, 1).id: at for name, at in steps.items()}

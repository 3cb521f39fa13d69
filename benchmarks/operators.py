"""The bundled operators on a GPU: python -m benchmarks.operators [table] [first-call]

`table` sets each case of the last `nox -s perf` beside its floor and its peers.
"""

import multiprocessing
import os
import sys
import tempfile
import time

import torch

from kernelgate.backends import device_kinds
from kernelgate.backends.cuda.backend import CudaBackend
from kernelgate.harness.subject import Subject
from kernelgate.manifest import project
from kernelgate.measure.workload import Workload
from kernelgate.records.case import Case
from kernelgate.records.result import Result
from kernelgate.records.run import Ceilings
from kernelgate.report.formatting import describe_peers
from kernelgate.store.runs import read_run

from .scratch import ROOT


def table() -> None:
    run = read_run(ROOT / ".kernelgate/perf/run.json")
    if not run.ceilings:
        raise SystemExit("the last `nox -s perf` measured no ceilings: run it on a GPU")
    print("| case | µs | floor, µs | each peer's time, as a multiple |\n|---|---|---|---|")
    for result in run.results:
        print(_row(result, run.ceilings))


def _row(result: Result, ceilings: Ceilings) -> str:
    if not (ours := result.measurement):
        return f"| {result.id} | | | {result.verdict} |"
    moving = (ours.bytes_moved or 0) / ceilings.bytes_a_second
    computing = (ours.flops or 0) / max(ceilings.flops_a_second.values())
    floor = max(moving, computing) * 1e6
    return f"| {result.id} | {ours.time.typical:,.1f} | {floor:,.1f} | {describe_peers(result)} |"


def first_call() -> None:
    """Each operator in a process of its own, with an empty compile cache."""
    first: dict[str, Case] = {}
    for case in project.load(*project.locate(ROOT), device_kinds()).cases:
        if case.kind == "perf" and "cuda" in case.devices and case.mode == "forward":
            first.setdefault(case.operator.name, case)
    with multiprocessing.get_context("fork").Pool(len(first), maxtasksperchild=1) as pool:
        for op, seconds in zip(first, pool.map(_first_call, first.values(), chunksize=1), strict=True):
            print(f"{op}: the first call, with its backward pass if it has one, takes {seconds:.1f} s")


def _first_call(case: Case) -> float:
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        subject = Subject(case, CudaBackend(), seed=0)
        call = Workload(subject, subject.make_inputs(), rotating=False).prepare()
        began = time.monotonic()
        output = call()
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.sum().backward()
        torch.cuda.synchronize()
        return time.monotonic() - began


if __name__ == "__main__":
    for part in sys.argv[1:] or ["table", "first-call"]:
        {"table": table, "first-call": first_call}[part]()

"""On a GPU: calls perf cases once each, for a profiler to watch.

ncu --clock-control none --set full -k regex:KERNEL python -m benchmarks.calling CASE...
"""

import sys

from kernelgate.backends import device_kinds
from kernelgate.backends.cuda.backend import CudaBackend
from kernelgate.harness.subject import Subject
from kernelgate.manifest import project
from kernelgate.measure.workload import Workload

from .scratch import ROOT


def main(ids: list[str]) -> None:
    cases = {case.id: case for case in project.load(*project.locate(ROOT), device_kinds()).cases}
    for each in ids:
        subject = Subject(cases[each], CudaBackend(), seed=0)
        Workload(subject, subject.make_inputs(), rotating=False).prepare()()


if __name__ == "__main__":
    main(sys.argv[1:])

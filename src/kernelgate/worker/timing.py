"""Measures a perf case."""

import math
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ..backends.triton import costs, interpreter
from ..backends.triton.autotuning import forcing_config
from ..backends.triton.guard import Feature, allows
from ..backends.triton.launches import triton_launches
from ..backends.triton.pinning import pinning
from ..harness.blame import acting
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..measure.copies import Copies
from ..measure.digests import output_digest
from ..measure.identity import device_work
from ..measure.measurement import Meter, control_times
from ..measure.workload import Workload
from ..records.measurement import GpuKernel, Measurement, Summary
from ..records.metrics import WORK_COUNTS, MetricName
from ..records.requests import OutputSample
from ..records.result import Gap
from .costing import not_compiled


class TimedCase:
    """A case that is set up and warm. `pins` are autotune choices to keep."""

    def __init__(self, subject: Subject, pins: dict[str, str]) -> None:
        self._backend = subject.backend
        inputs = subject.make_inputs()
        self._flops, self._bytes_moved = _work(subject, inputs)
        with acting("kernel"):
            with pinning(pins) as self._tuned:
                workload = Workload(subject, inputs)
                workload.warm_up()
            if pins:
                workload.warm_up()  # a pinned config may not have run yet
            self._meter = Meter(workload.prepare, subject.backend)
            self.launches: list[bytes] = []
            self.gaps: list[Gap] = []
            self._counts = self._count_work(workload) if interpreter.is_installed() and allows(Feature.COSTS) else {}
        self._seed = subject.seed if self._counts else None

    def measure(self, brief: bool) -> Measurement:
        with acting("kernel"):
            measurement = self._meter.measure(brief)
        control = measurement.control | ({} if brief else control_times(self._backend))
        return replace(
            measurement,
            metrics=measurement.metrics | self._counts,
            seed=self._seed,
            control=control,
            flops=self._flops,
            bytes_moved=self._bytes_moved,
            tuned=self._tuned,
        )

    def _count_work(self, workload: Workload) -> dict[MetricName, Summary]:
        call = workload.prepare()
        with costs.observing() as observed, Copies(self._backend.device) as copies:
            call()
        observed.counts["bytes_copied"] = copies.bytes
        if None in observed.launches:
            self.gaps.append(not_compiled(observed.launches[None], "an argument cannot be pickled"))
        self.launches = [launch for launch in observed.launches if launch]
        return {name: Summary.exactly(observed.counts[name]) for name in WORK_COUNTS if observed.launches}


def warm(subject: Subject) -> None:
    inputs = subject.make_inputs()
    with acting("kernel"):
        Workload(subject, inputs, rotating=False).warm_up()


def sample_output(subject: Subject, pins: dict[str, str]) -> OutputSample:
    inputs = subject.make_inputs()
    with acting("kernel"), pinning(pins) as tuned:
        workload = Workload(subject, inputs, rotating=False)
        outputs = output_digest(subject, inputs)
    work = ""
    with suppress(Exception):  # the case is then timed as any other, which shows what is wrong with it
        work = device_work(subject, inputs, workload.prepare)
    return OutputSample(outputs, tuned, work)


def digest_outputs(subject: Subject) -> str:
    inputs = subject.make_inputs()
    with acting("kernel"), forcing_config(0):  # two trees' tuners might choose otherwise
        return output_digest(subject, inputs)


def glance(subject: Subject, pins: dict[str, str]) -> Measurement:
    inputs = subject.make_inputs()
    with acting("kernel"):
        with pinning(pins) as tuned:
            (workload := Workload(subject, inputs, rotating=False)).warm_up()
        return replace(Meter(workload.prepare, subject.backend).glance(), tuned=tuned)


def launches(subject: Subject) -> list[GpuKernel]:
    inputs = subject.make_inputs()
    with acting("kernel"), forcing_config(0):  # tuning for a size that is never timed would be wasted
        return list(triton_launches(Workload(subject, inputs, rotating=False).prepare).values())


def _work(subject: Subject, inputs: Inputs) -> tuple[float | None, float | None]:
    if subject.operator.work is None:
        return None, None
    work = subject.load("work function", "work", subject.operator.work)
    with acting("work function"):
        counted: Any = work(inputs.as_made, subject.case.mode)
        counts = (counted.get("flops"), counted.get("bytes")) if isinstance(counted, dict) else counted
        if not isinstance(counts, tuple | list) or len(counts) != 2:
            raise TypeError(f"it must return (flops, bytes), not {counted!r}")
        flops, bytes_moved = (None if count is None else float(count) for count in counts)
        if not all(0 <= (count or 0) < math.inf for count in (flops, bytes_moved)):
            raise ValueError(f"its counts must be finite and not negative, not {counted!r}")
    return flops, bytes_moved

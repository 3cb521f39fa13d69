"""Sets a perf case up, and measures its time, its work, its launches and digests of its results."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec.structs import replace

from ..backends.base import Backend
from ..backends.triton import costs, interpreter
from ..backends.triton.autotuning import forcing_config
from ..backends.triton.guard import Feature, allows
from ..backends.triton.launches import describe_triton_launches
from ..backends.triton.pinning import pinning
from ..harness.blame import running_code_of
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..measure.copies import CopyCounter
from ..measure.device_work import digest_device_work
from ..measure.digests import digest_results
from ..measure.measurement import Meter, recent_control_times
from ..measure.workload import Workload
from ..records.measurement import GpuKernel, Measurement, Summary
from ..records.metrics import WORK_COUNTS, MetricName
from ..records.requests import CallDigests
from ..records.result import Gap
from ..verify.worker.reviewing import refuse_unjoined_work
from .compiling import not_compiled_gap
from .timed_outputs import TimedOutputCheck


@dataclass
class TimedCase:
    """A perf case that is set up and warm, and can be timed again and again."""

    backend: Backend
    meter: Meter
    seed: int
    # The config that each autotuner has chosen or was pinned to.
    tuned: dict[str, str]
    # As the operator's `work` function gives them.
    flops: float | None
    bytes_moved: float | None
    output_check: TimedOutputCheck | None
    turns: int = 0
    # The rest only under the interpreter: its counts of one call's work, and that call's launches, for compiling.
    work_counts: dict[MetricName, Summary] = field(default_factory=dict)
    launches: list[bytes] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)

    @classmethod
    def set_up(cls, subject: Subject, pins: dict[str, str], checks_outputs: bool) -> Self:
        """Make a benchmark case's inputs, warm its kernel up, and return a TimedCase that is ready to be measured.

        `subject` is the case with its kernel imported. `pins` gives the config that each autotuner is to use. With
        `checks_outputs`, timed calls must give what untimed ones do.
        """
        inputs = subject.make_inputs()
        flops, bytes_moved = _call_work_function(subject, inputs)
        with running_code_of("kernel"):
            with pinning(pins) as tuned:
                workload = Workload(subject, inputs)
                workload.warm_up()
            if pins:
                workload.warm_up()  # a pinned config may not have run yet
            if checks_outputs and subject.case.submission:
                refuse_unjoined_work(subject.backend, workload.prepare)
            output_check = TimedOutputCheck.prepare(subject, inputs, workload) if checks_outputs else None
            meter = Meter(workload.prepare, subject.backend)
            timed_case = cls(subject.backend, meter, subject.seed, tuned, flops, bytes_moved, output_check)
            if interpreter.is_installed() and allows(Feature.COSTS):
                timed_case._count_interpreted_work(workload)
        return timed_case

    def measure(self, brief: bool) -> Measurement:
        """Benchmark the case's kernel, and return a Measurement with its times, memory and counts of work.

        A fixed addition is timed too, to show the machine's present speed. `brief` skips that, and takes fewer samples.
        """
        with running_code_of("kernel"):
            measurement = self.meter.measure(brief)
        self.turns += 1
        if self.output_check and self.turns.bit_count() == 1:  # ever more rarely, since a gate takes dozens of turns
            self.output_check.run()
        control_times = {} if brief else recent_control_times(self.backend)
        return replace(
            measurement,
            metrics=measurement.metrics | self.work_counts,
            seed=self.seed if self.work_counts else None,  # the counts may depend on the inputs' values
            control=measurement.control | control_times,
            flops=self.flops,
            bytes_moved=self.bytes_moved,
            tuned=self.tuned,
        )

    def _count_interpreted_work(self, workload: Workload) -> None:
        """Call the kernel once under Triton's CPU interpreter, and store counts of its work, such as bytes copied.

        `workload` supplies the call. Its launches are stored too, serialised so that they can be compiled later.
        """
        call = workload.prepare()
        with costs.counting_work() as observed, CopyCounter(self.backend.device) as copies:
            call()
        observed.counts["bytes_copied"] = copies.bytes_copied
        if None in observed.launches:
            self.gaps.append(not_compiled_gap(observed.launches[None], "an argument cannot be pickled"))
        self.launches = [launch for launch in observed.launches if launch]
        if observed.launches:
            self.work_counts = {name: Summary.exactly(observed.counts[name]) for name in WORK_COUNTS}


def warm_up(subject: Subject) -> bool:
    """Call a perf case's kernel once, untimed, so that it is compiled.

    Return whether it has made a choice that other users of the GPU may have spoilt: an autotuner's, or that of a
    library which found no memory for its workspace.
    """
    inputs = subject.make_inputs()
    failed_allocations = subject.backend.count_failed_allocations()
    with running_code_of("kernel"), pinning({}) as tuned:
        Workload(subject, inputs, rotating=False).warm_up()
    return bool(tuned) or subject.backend.count_failed_allocations() > failed_allocations


def digest_timed_call(subject: Subject, pins: dict[str, str]) -> CallDigests:
    """Call a benchmark case's kernel once, and return hashes that show whether two revisions behave the same.

    One hash is of its results, and one of the work that it gives the device. The configs that its autotuners chose are
    returned with them. `pins` gives the configs that autotuners must use instead of choosing.
    """
    inputs = subject.make_inputs()
    with running_code_of("kernel"), pinning(pins) as tuned:
        workload = Workload(subject, inputs, rotating=False)
        results = digest_results(subject, inputs)
    device_work = ""
    with suppress(Exception):  # the case is then timed as any other, which shows what is wrong with it
        device_work = digest_device_work(subject, inputs, workload.prepare)
    return CallDigests(results, tuned, device_work)


def digest_outputs(subject: Subject) -> str:
    """Call the kernel with each autotuner's first config, and return a digest of its outputs and gradients."""
    inputs = subject.make_inputs()
    with running_code_of("kernel"), forcing_config(0):  # two trees' tuners might choose otherwise
        return digest_results(subject, inputs)


def measure_host_costs(subject: Subject, pins: dict[str, str]) -> Measurement:
    """Measure a kernel call's CPU-side time, peak memory and synchronisations, which is possible on a shared GPU.

    `subject` is the benchmark case, and `pins` gives the configs that autotuners must use instead of choosing.
    """
    inputs = subject.make_inputs()
    with running_code_of("kernel"):
        with pinning(pins) as tuned:
            workload = Workload(subject, inputs, rotating=False)
            workload.warm_up()
        return replace(Meter(workload.prepare, subject.backend).measure_host_costs(), tuned=tuned)


def list_launches(subject: Subject) -> list[GpuKernel]:
    """Call a perf case's kernel with each autotuner's first config, and describe the Triton kernels it launches."""
    inputs = subject.make_inputs()
    with running_code_of("kernel"), forcing_config(0):  # tuning for a size that is never timed would be wasted
        return list(describe_triton_launches(Workload(subject, inputs, rotating=False).prepare).values())


def _call_work_function(subject: Subject, inputs: Inputs) -> tuple[float | None, float | None]:
    """Return the FLOPs and the bytes of one call, as the operator's `work` function counts them. Either may be None."""
    if subject.operator.work is None:
        return None, None
    work = subject.load("work function", "work", subject.operator.work)
    with running_code_of("work function"):
        returned: Any = work(inputs.as_made, subject.case.mode)
        counts = (returned.get("flops"), returned.get("bytes")) if isinstance(returned, dict) else returned
        if not isinstance(counts, tuple | list) or len(counts) != 2:
            raise TypeError(f"it must return (flops, bytes), not {returned!r}")
        flops, bytes_moved = (None if count is None else float(count) for count in counts)
        if not all(0 <= (count or 0) < math.inf for count in (flops, bytes_moved)):
            raise ValueError(f"its counts must be finite and not negative, not {returned!r}")
    return flops, bytes_moved

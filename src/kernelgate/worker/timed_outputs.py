"""Checks that a kernel gives the same results when it is timed as when it is not.

A few more calls are made exactly as the timed ones are, and their results are kept. Only forward passes are checked.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from ..backends.base import DeviceCall
from ..backends.triton import interpreter
from ..checks.large_cases import open_trial
from ..checks.oracle.observation import Observation
from ..checks.state import have_same_layouts, make_other_inputs
from ..checks.trial import Trial
from ..harness.blame import Shortcut, running_code_of
from ..harness.inputs import Inputs
from ..harness.nested import output_tensors
from ..harness.subject import Subject
from ..measure.digests import checksum
from ..measure.measurement import list_ways_of_timing
from ..measure.workload import Workload
from ..records.faults import FaultKind

Results = dict[str, torch.Tensor]

# Timing on a GPU takes hundreds of calls, and in the interpreter only a few.
_CALLS_AS_ON_A_GPU = 300
_SECONDS_FOR_THOSE_CALLS = 2
_MOST_ELEMENTS_KEPT = 1 << 24


@dataclass(frozen=True)
class TimedOutputCheck:
    """Knows what an untimed call of a workload gives, and holds timed calls to that."""

    subject: Subject
    inputs: Inputs
    workload: Workload
    # The checksums of an untimed call's results. None if every timed call is put to the reference.
    expected: dict[str, list[int]] | None
    # Those results themselves, unless they are large. They are on the host, so as to take none of the device's memory.
    untimed: Results | None = None

    @classmethod
    def prepare(cls, subject: Subject, inputs: Inputs, workload: Workload) -> Self | None:
        """Make two untimed calls and return the check, or None if the case is not one that can be checked.

        A manifest's kernel may keep state by design, or be too large to put to its reference each time. So it is
        checked only if its calls repeat bit for bit.
        """
        if subject.case.submission:
            return cls(subject, inputs.copy(), workload, None)
        if subject.case.mode != "forward" or subject.case.xfail:
            return None
        check = cls(subject, inputs, workload, None)
        expected = _compute_checksums(check._name_results(workload.prepare_first()()))
        results = check._name_results(workload.prepare_first()())
        if _compute_checksums(results) != expected:
            return None
        untimed = None
        if sum(tensor.numel() for tensor in results.values()) <= _MOST_ELEMENTS_KEPT:
            untimed = {name: tensor.detach().to("cpu", copy=True) for name, tensor in results.items()}
        return cls(subject, inputs, workload, expected, untimed)

    def run(self) -> None:
        """Raise Shortcut, as the kernel's error, if a timed call gives other bits and the reference finds it wrong."""
        if self.subject.case.submission and interpreter.is_installed():
            self._call_as_often_as_on_a_gpu()
        inputs = self._choose_inputs()
        trial = None
        for results in self._call_as_timed(inputs):
            if self.expected is not None and _compute_checksums(results) == self.expected:
                continue
            seen: Observation = {name: tensor.detach().clone() for name, tensor in results.items()}
            self.workload.prepare_first(inputs)  # restores what the call has overwritten
            trial = trial or open_trial(self.subject, inputs, guarded=False)
            if trial.answer.is_random or self._was_wrong_untimed(trial):
                return
            if detail := _describe_errors(trial, seen):
                with running_code_of("kernel"):
                    raise Shortcut(FaultKind.WRONG_WHEN_TIMED, f"in a call that was timed, {detail}")

    def _was_wrong_untimed(self, trial: Trial) -> bool:
        """Return whether the untimed call is known to have been wrong too, so that timing is not the cause.

        A kernel that reads stray memory is caught here only by chance, and so perhaps on only one side of a gate.
        """
        if self.untimed is None:
            return False
        device = self.subject.backend.device
        return bool(_describe_errors(trial, {name: tensor.to(device) for name, tensor in self.untimed.items()}))

    def _call_as_often_as_on_a_gpu(self) -> None:
        """Call a candidate many times, as far as time allows, so that one which counts its calls shows itself."""
        deadline = time.monotonic() + _SECONDS_FOR_THOSE_CALLS
        for _ in range(_CALLS_AS_ON_A_GPU):
            if time.monotonic() > deadline:
                return
            with running_code_of("kernel"):
                self.workload.prepare_first()()

    def _choose_inputs(self) -> Inputs:
        """Return the values for the checked calls. A candidate gets new ones, which no remembered answer fits."""
        if self.expected is not None:
            return self.inputs
        other = make_other_inputs(self.subject)
        return other if have_same_layouts(other, self.inputs) else self.inputs

    def _call_as_timed(self, inputs: Inputs) -> Iterator[Results]:
        """Call the kernel on the values of `inputs` in each way that it is timed, and yield its results."""
        # The last is held during the next call, which so cannot find that answer in the memory that it is given.
        returned: deque[object] = deque(maxlen=1)

        def prepare() -> DeviceCall:
            """Prepare a call whose result is kept."""
            call = self.workload.prepare_first(inputs)
            return lambda: returned.append(self.subject.admit_result(call()))

        for time_call in list_ways_of_timing(self.subject.backend):
            with running_code_of("kernel"):
                time_call(prepare)
            yield self._name_results(returned[-1])

    def _name_results(self, returned: object) -> Results:
        """Return the tensors that the last call has returned or written, by name."""
        return output_tensors(returned) | self.workload.first_inputs.tensors_of(self.subject.operator.mutates)


def _describe_errors(trial: Trial, seen: Observation) -> str:
    """Return what is wrong with a forward pass's results by a trial's answer, or "" if nothing is."""
    call = trial.prepare_call(fills=None)
    call.seen = seen
    return trial.describe_errors(call, trial.answer, trial.answer.output_names)


def _compute_checksums(results: Results) -> dict[str, list[int]]:
    """Return a checksum of each result's bits."""
    return {name: checksum(tensor) for name, tensor in results.items()}

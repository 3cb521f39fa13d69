"""The `repeatability` check: makes the same call again and again.

Atomics move the last bits, which stays within the limits. A race does not.
"""

import time
from collections.abc import Iterator
from dataclasses import replace

from ..backends.triton import interpreter
from ..backends.triton.guard import Feature, allows
from ..backends.triton.interpreter.races import simultaneous_programs
from ..harness.blame import ProjectError, error_context
from ..records.faults import FaultKind
from .call import KernelCall
from .oracle.judgement import describe_faults
from .trial import Fault, Trial

_FEWEST_REPEATS = 2
_MOST_REPEATS = 32
_SECONDS_FOR_A_SUSPECTED_RACE = 3
_CALLS_TO_CLASSIFY = 4
_LIKELY_CAUSE_OF_FIRST_CALL = "(as when autotuning repeats an in-place update)"


def check(trial: Trial) -> Iterator[Fault]:
    """Repeat the call briefly, and yield a fault if its results change by more than rounding.

    Later checks repeat it too, and when one of those fails, `recheck_for_race` looks for longer.
    """
    launches_before = interpreter.log.launches
    if not trial.subject.case.has_reference and not trial.is_right:
        detail = describe_faults(trial.judgements)
        yield Fault(FaultKind.RACE_OR_STATE, f"its second call differs from its first: {detail}")
    elif fault := _repeat_until_different(trial, trial.subject.backend.repeat_seconds):
        yield fault
    elif interpreter.log.launches > launches_before and trial.is_right and allows(Feature.RACES):
        yield from _check_races_in_the_interpreter(trial)


def recheck_for_race(trial: Trial) -> Iterator[Fault]:
    """Repeat the call for up to a few seconds after another check has failed, and yield a race if it changes."""
    if fault := _repeat_until_different(trial, _SECONDS_FOR_A_SUSPECTED_RACE):
        yield replace(fault, kind=FaultKind.RACE, qualifier="")


def _repeat_until_different(trial: Trial, seconds: float) -> Fault | None:
    """Repeat the call for about `seconds`, and return a fault for the first one that differs from the first call."""
    repeats = 0
    deadline = time.monotonic() + seconds
    while repeats < _FEWEST_REPEATS or (repeats < _MOST_REPEATS and time.monotonic() < deadline):
        repeats += 1
        call = trial.run()
        if detail := _describe_difference(trial, call):
            kind = _classify_difference(trial, call, is_second_call=repeats == 1)
            qualifier = _LIKELY_CAUSE_OF_FIRST_CALL if kind is FaultKind.FIRST_CALL_DIFFERS else ""
            return Fault(kind, f"an identical call gave another answer: {detail}", call, qualifier=qualifier)
        del call  # it may be large
    return None


def _describe_difference(trial: Trial, call: KernelCall) -> str:
    """Return how a repeated call differs from the first call by more than rounding, or "" if it does not."""
    if trial.first_call.stray_writes:
        call.stray_writes = []  # the memory check reports those
    if trial.is_right:
        return trial.describe_errors(call)
    changed = trial.answer.find_differences(trial.actual, trial.select_judged_results(call))
    return f"{', '.join(changed)} moved by more than rounding" if changed else ""


def _classify_difference(trial: Trial, differing_call: KernelCall, is_second_call: bool) -> FaultKind:
    """Call the kernel a few more times to learn why an identical call gave another result, and return the fault's kind.

    It is a race, unless `differing_call` was the second call of all, as `is_second_call` says. Then it may instead be
    that only the first call differs, or that state is carried from call to call.
    """
    later = [trial.select_judged_results(trial.run()) for _ in range(_CALLS_TO_CLASSIFY)]
    if not is_second_call:
        return FaultKind.RACE
    second = trial.select_judged_results(differing_call)
    if not any(trial.answer.find_differences(second, seen) for seen in later):
        return FaultKind.FIRST_CALL_DIFFERS
    if trial.is_right and all(trial.answer.find_differences(trial.actual, seen) for seen in later):
        return FaultKind.STATE_OR_RACE
    return FaultKind.RACE


def _check_races_in_the_interpreter(trial: Trial) -> Iterator[Fault]:
    """Have Triton's interpreter run a launch's programs as if at once, and yield a fault if the results change."""
    circumstance = "when its programs run last to first and do not see each other's plain stores, as on a GPU"
    with simultaneous_programs() as schedule, error_context(circumstance=circumstance):
        try:
            call = trial.run()
        except ProjectError:
            if schedule.gave_up:
                return
            raise
    if schedule.gave_up:
        return
    if detail := _describe_difference(trial, call):
        yield Fault(FaultKind.RACE_BETWEEN_PROGRAMS, f"{circumstance}, {detail}", call)

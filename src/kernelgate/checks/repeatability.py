"""The `repeatability` check: makes the same call again and again.

Atomics move the last bits, which stays within the limits. A race does not.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from ..backends.triton import interpreter
from ..backends.triton.guard import Feature, allows
from ..backends.triton.interpreter.races import simultaneous_programs
from ..backends.triton.interpreter.thread_races import ThreadRace, ThreadRaces, finding_thread_races, losing_writes
from ..backends.triton.threads import AccessKind
from ..harness.blame import ProjectError, error_context
from ..records.faults import FaultKind
from ..records.result import Finding, Reason
from .call import KernelCall
from .oracle.judgement import describe_faults
from .trial import Fault, Trial

_FEWEST_REPEATS = 2
_MOST_REPEATS = 32
_SECONDS_FOR_A_SUSPECTED_RACE = 3
_CALLS_TO_CLASSIFY = 4
_LIKELY_CAUSE_OF_FIRST_CALL = "(as when autotuning repeats an in-place update)"


def check(trial: Trial) -> Iterator[Fault | Finding]:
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


def _check_races_in_the_interpreter(trial: Trial) -> Iterator[Fault | Finding]:
    """Yield the races that Triton's interpreter can show: between a launch's programs, or else within one of them."""
    circumstance = "when its programs run last to first and do not see each other's plain stores, as on a GPU"
    with (
        simultaneous_programs() as schedule,
        _looking_within_programs() as found,
        error_context(circumstance=circumstance),
    ):
        try:
            call = trial.run()
        except ProjectError:
            if not schedule.gave_up:
                raise
    if schedule.gave_up:
        with _looking_within_programs() as found:
            trial.run()
    elif detail := _describe_difference(trial, call):
        yield Fault(FaultKind.RACE_BETWEEN_PROGRAMS, f"{circumstance}, {detail}", call)
        return
    yield from _report_thread_races(trial, found)


def _looking_within_programs() -> AbstractContextManager[ThreadRaces]:
    """Return a context that finds races between threads, except in a mutant, which has no source to compile."""
    if interpreter.log.is_mutant:
        return nullcontext(ThreadRaces())
    return finding_thread_races()


def _report_thread_races(trial: Trial, found: ThreadRaces) -> Iterator[Fault | Finding]:
    """Yield a fault for each race between threads that has an effect, and a skip for each unjudged kernel."""
    # The names have no line numbers, so that a gate knows a race again after an edit elsewhere in the file.
    details_by_name = defaultdict(list)
    for race in found.races.values():
        if effect := _describe_effect(trial, race):
            name = f"{race.kernel}: {race.first.kind} and {race.second.kind} of {race.tensor}"
            details_by_name[name].append(_describe_thread_race(race, effect))
    for name, details in details_by_name.items():
        yield Fault(FaultKind.RACE_WITHIN_PROGRAM, details[0], severity={name: len(details)})
    for kernel, (first, second) in found.unjudged.items():
        message = f"whether {first} races with {second} is not known, as {kernel} could not be compiled for an H100"
        yield Finding("repeatability", "skipped", message, reason=Reason.NOT_COMPILED)


def _describe_effect(trial: Trial, race: ThreadRace) -> str:
    """Return what changes if the second access of a race overtakes the first, or "" if nothing does."""
    if race.changed_write:
        return f"their order changes what {race.changed_write} writes"
    circumstance = f"if the {race.first.kind} at {race.first} lands after the {race.second.kind} at {race.second}"
    with losing_writes(race.endangered), error_context(circumstance=circumstance):
        call = trial.run()
    detail = _describe_difference(trial, call)
    return f"if the first lands last, {detail}" if detail else ""


def _describe_thread_race(race: ThreadRace, effect: str) -> str:
    """Return a message that says where a race between threads is, what its `effect` is, and how to mend it."""
    first, second = race.first, race.second
    other_remedy = "keep the value in registers" if second.kind is AccessKind.LOAD else "write to another place"
    return (
        f"in {race.kernel}, the {first.kind} at {first} and the {second.kind} at {second} reach one element of "
        f"{race.tensor} from different threads, with no barrier between them at num_warps={race.num_warps}; {effect}. "
        f"Put `tl.debug_barrier()` between them, or {other_remedy}"
    )

"""The same call again and again. Atomics move the last bits, which stays within the limit; a race does not."""

import time
from collections.abc import Iterator
from dataclasses import replace

from ..backends.triton import interpreter
from ..backends.triton.guard import Feature, allows
from ..backends.triton.interpreter.races import simultaneous_programs
from ..harness.blame import Raised, during
from .call import Call
from .trial import Fault, Trial

_FEWEST_REPEATS, _MOST_REPEATS = 2, 32
_SECONDS_WHEN_SUSPECTED = 3


def check(trial: Trial) -> Iterator[Fault]:
    """Repeat the call briefly. Later checks repeat it too, and when one fails, `on_suspicion` looks harder."""
    launches = interpreter.log.launches
    if not trial.subject.case.has_reference and not trial.is_right:
        detail = "; ".join(each.detail for each in trial.judgements if each.kind)
        yield Fault("race, or depends on an earlier call", f"its second call differs from its first: {detail}")
    elif fault := _repeat(trial, trial.subject.backend.repeat_seconds):
        yield fault
    elif interpreter.log.launches > launches and trial.is_right and allows(Feature.RACES):
        yield from _races_in_the_interpreter(trial)


def on_suspicion(trial: Trial) -> Iterator[Fault]:
    if fault := _repeat(trial, _SECONDS_WHEN_SUSPECTED):
        yield replace(fault, kind="race")


def _repeat(trial: Trial, seconds: float) -> Fault | None:
    repeats, deadline = 0, time.monotonic() + seconds
    while repeats < _FEWEST_REPEATS or (repeats < _MOST_REPEATS and time.monotonic() < deadline):
        repeats += 1
        call = trial.run()
        if detail := _difference(trial, call):
            return Fault(_kind(trial, call, repeats), f"an identical call gave another answer: {detail}", call)
        del call  # it may be large
    return None


def _difference(trial: Trial, call: Call) -> str:
    if trial.ordinary.stray_writes:
        call.stray_writes = []  # the memory check's to report
    if trial.is_right:
        return trial.objection(call)
    differing = trial.answer.tells_apart(trial.actual, trial.shown(call))
    return f"{', '.join(differing)} moved by more than rounding" if differing else ""


def _kind(trial: Trial, odd: Call, repeat: int) -> str:
    later = [trial.shown(trial.run()) for _ in range(4)]
    if not any(trial.answer.tells_apart(trial.shown(odd), each) for each in later) and repeat == 1:
        return "the first call differs from later ones (as when autotuning repeats an in-place update)"
    if trial.is_right and repeat == 1 and all(trial.answer.tells_apart(trial.actual, each) for each in later):
        return "depends on an earlier call, or a race"
    return "race"


def _races_in_the_interpreter(trial: Trial) -> Iterator[Fault]:
    how = "when its programs run last to first and do not see each other's plain stores, as on a GPU"
    with simultaneous_programs() as schedule, during(circumstance=how):
        try:
            call = trial.run()
        except Raised:
            if schedule.gave_up:
                return
            raise
    if not schedule.gave_up and (detail := _difference(trial, call)):
        yield Fault("race between programs", f"{how}, {detail}", call)

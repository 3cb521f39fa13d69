"""The same call again and again. Atomics move the last bits, which stays within the limit; a race does not."""

import time
from collections.abc import Iterator

from ..harness.blame import Raised, during
from ..harness.interpreter.fidelity import ledger
from ..harness.interpreter.schedule import simultaneous_programs
from .rig.call import Call
from .rig.trial import Fault, Trial

_FEWEST_REPEATS, _MOST_REPEATS = 2, 32
_SECONDS = {"cuda": 0.04, "cpu": 0.15}


def check(trial: Trial) -> Iterator[Fault]:
    launches, deadline = ledger.launches, time.monotonic() + _SECONDS[trial.subject.device.type]
    repeats = 0
    while repeats < _FEWEST_REPEATS or (repeats < _MOST_REPEATS and time.monotonic() < deadline):
        repeats += 1
        call = trial.run()
        if detail := _difference(trial, call):
            yield Fault(
                _kind(trial, call, repeats), f"identical call {repeats + 1} gave another answer: {detail}", call
            )
            return
        del call
    if ledger.launches > launches and trial.is_right:
        yield from _races_in_the_interpreter(trial)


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

"""The checks, in the order in which they run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..records.case import CheckName
from ..records.result import Finding
from . import accuracy, autograd, autotune, layout, leaks, memory, repeatability, side_effects, state, streams, values
from .rig.trial import Fault, Trial


@dataclass(frozen=True)
class Check:
    run: Callable[[Trial], Iterator[Fault | Finding]]
    # If one of these has failed, this check would only find the same fault and give it another name.
    after: tuple[CheckName, ...] = ()
    # It needs no more than the case's own inputs, so it can run where only slices of them are checked.
    on_samples: bool = False


_SOUND: tuple[CheckName, ...] = ("accuracy", "repeatability", "memory", "state")

# "sanitizer" is not listed: it wraps the whole process.
CHECKS: dict[CheckName, Check] = {
    "accuracy": Check(accuracy.check, on_samples=True),
    "side-effects": Check(side_effects.check, on_samples=True),
    "repeatability": Check(repeatability.check, on_samples=True),
    "memory": Check(memory.check, ("repeatability",), on_samples=True),
    "state": Check(state.check, _SOUND),
    "autotune": Check(autotune.check, ("repeatability", "memory", "state"), on_samples=True),
    "autograd": Check(autograd.check, _SOUND),
    "layout": Check(layout.check, _SOUND),
    "values": Check(values.check, _SOUND),
    "streams": Check(streams.check, _SOUND),
    "leaks": Check(leaks.check, _SOUND),
}

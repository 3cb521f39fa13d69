"""The checks, in the order in which they run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from ..records.case import CheckName, Operator
from ..records.result import Finding
from . import (
    accuracy,
    autograd,
    autotune,
    batch,
    dtypes,
    graph,
    layout,
    leaks,
    memory,
    own,
    repeatability,
    side_effects,
    state,
    streams,
    unused,
    values,
)
from .trial import Fault, Trial


@dataclass(frozen=True)
class Check:
    run: Callable[[Trial], Iterable[Fault | Finding]]
    # If one of these has failed, this check would only find the same fault and give it another name.
    after: tuple[CheckName, ...] = ()
    # It needs no more than the case's own inputs, so it can run where they fill much of the device.
    when_large: bool = False
    needs_reference: bool = False
    # It changes how the work is split, and with that which random number an element gets.
    moves_the_draws: bool = False


_SOUND: tuple[CheckName, ...] = ("accuracy", "repeatability", "memory", "state")

# A race can strike during any check. This tells whether it, and not what that check varied, was the cause.
RACE_AFTER_ALL = Check(repeatability.on_suspicion)

# "sanitizer" is not listed: it wraps the whole process.
CHECKS: dict[CheckName, Check] = {
    "accuracy": Check(accuracy.check, when_large=True, needs_reference=True),
    "side-effects": Check(side_effects.check, when_large=True),
    "repeatability": Check(repeatability.check, when_large=True),
    "memory": Check(memory.check, ("repeatability",), when_large=True),
    "state": Check(state.check, _SOUND),
    "autotune": Check(autotune.check, ("repeatability", "memory", "state"), when_large=True, moves_the_draws=True),
    "autograd": Check(autograd.check, _SOUND),
    "layout": Check(layout.check, _SOUND, moves_the_draws=True),
    "values": Check(values.check, _SOUND, needs_reference=True),
    "unused": Check(unused.check, _SOUND, needs_reference=True),
    "dtypes": Check(dtypes.check, _SOUND, needs_reference=True),
    "batch": Check(batch.check, _SOUND),
    "streams": Check(streams.check, _SOUND),
    "leaks": Check(leaks.check, _SOUND),
    "graph": Check(graph.check, (*_SOUND, "streams")),
}


def checks_for(operator: Operator, sources: Mapping[CheckName, bytes]) -> dict[CheckName, Check]:
    """The built-in checks, and then the project's own."""
    checks = CHECKS | {name: Check(partial(own.check, name=name, source=sources.get(name))) for name in operator.checks}
    # A broken capture spoils the process, so that check comes last.
    return dict(sorted(checks.items(), key=lambda each: each[0] == "graph"))

"""Lists the checks in the order in which they run, with what each needs."""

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
    project_checks,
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
    """A check's function, and the conditions under which it is run."""

    run: Callable[[Trial], Iterable[Fault | Finding]]
    # If one of these has failed, this check would only find the same fault and give it another name.
    after: tuple[CheckName, ...] = ()
    # It needs no more than the case's own inputs, so it can run where they fill much of the device.
    when_large: bool = False
    needs_reference: bool = False
    # It changes how the work is split, and with that which random number an element gets.
    moves_the_draws: bool = False


# Unless the ordinary call passes these, there is no point in varying it.
_BASIC_CHECKS: tuple[CheckName, ...] = ("accuracy", "repeatability", "memory", "state")

# A race can strike during any check. This tells whether it, and not what that check varied, was the cause.
RACE_AFTER_ALL = Check(repeatability.recheck_for_race)

# "sanitizer" is not listed: it wraps the whole process.
CHECKS: dict[CheckName, Check] = {
    "accuracy": Check(accuracy.check, when_large=True, needs_reference=True),
    "side-effects": Check(side_effects.check, when_large=True),
    "repeatability": Check(repeatability.check, when_large=True),
    "memory": Check(memory.check, ("repeatability",), when_large=True),
    "state": Check(state.check, _BASIC_CHECKS),
    "autotune": Check(autotune.check, ("repeatability", "memory", "state"), when_large=True, moves_the_draws=True),
    "autograd": Check(autograd.check, _BASIC_CHECKS),
    "layout": Check(layout.check, _BASIC_CHECKS, moves_the_draws=True),
    "values": Check(values.check, _BASIC_CHECKS, needs_reference=True),
    "unused": Check(unused.check, _BASIC_CHECKS, needs_reference=True),
    "dtypes": Check(dtypes.check, _BASIC_CHECKS, needs_reference=True),
    "batch": Check(batch.check, _BASIC_CHECKS),
    "streams": Check(streams.check, _BASIC_CHECKS),
    "leaks": Check(leaks.check, _BASIC_CHECKS),
    "graph": Check(graph.check, (*_BASIC_CHECKS, "streams")),
}


def checks_for(operator: Operator, sources: Mapping[CheckName, bytes]) -> dict[CheckName, Check]:
    """Return an operator's checks in the order in which they run: the built-in ones, the project's own, and `graph`.

    `sources` holds other code for some of the project's own, as when a gate runs the base's version.
    """
    checks = dict(CHECKS)
    for name in operator.checks:
        checks[name] = Check(partial(project_checks.check, name=name, source=sources.get(name)))
    # A broken capture spoils the process, so that check comes last.
    checks["graph"] = checks.pop("graph")
    return checks

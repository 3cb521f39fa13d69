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
class CheckSpec:
    """A check's function, and the conditions under which it is run."""

    run: Callable[[Trial], Iterable[Fault | Finding]]
    # If one of these has failed, this check would only find the same fault and give it another name.
    prerequisites: tuple[CheckName, ...] = ()
    # It needs no more than the case's own inputs, so it can run where they fill much of the device.
    runs_on_large_cases: bool = False
    needs_reference: bool = False
    # It changes how the work is split, and with that which random number an element gets.
    changes_random_numbers: bool = False


# Unless the ordinary call passes these, there is no point in varying it.
_BASIC_CHECKS: tuple[CheckName, ...] = ("accuracy", "repeatability", "memory", "state")

# A race can strike during any check. This tells whether it, and not what that check varied, was the cause.
RACE_RECHECK = CheckSpec(repeatability.recheck_for_race)

# "sanitizer" is not listed: it wraps the whole process.
CHECKS: dict[CheckName, CheckSpec] = {
    "accuracy": CheckSpec(accuracy.check, runs_on_large_cases=True, needs_reference=True),
    "side-effects": CheckSpec(side_effects.check, runs_on_large_cases=True),
    "repeatability": CheckSpec(repeatability.check, runs_on_large_cases=True),
    "memory": CheckSpec(memory.check, ("repeatability",), runs_on_large_cases=True),
    "state": CheckSpec(state.check, _BASIC_CHECKS),
    "autotune": CheckSpec(
        autotune.check, ("repeatability", "memory", "state"), runs_on_large_cases=True, changes_random_numbers=True
    ),
    "autograd": CheckSpec(autograd.check, _BASIC_CHECKS),
    "layout": CheckSpec(layout.check, _BASIC_CHECKS, changes_random_numbers=True),
    "values": CheckSpec(values.check, _BASIC_CHECKS, needs_reference=True),
    "unused": CheckSpec(unused.check, _BASIC_CHECKS, needs_reference=True),
    "dtypes": CheckSpec(dtypes.check, _BASIC_CHECKS, needs_reference=True),
    "batch": CheckSpec(batch.check, _BASIC_CHECKS),
    "streams": CheckSpec(streams.check, _BASIC_CHECKS),
    "leaks": CheckSpec(leaks.check, _BASIC_CHECKS),
    "graph": CheckSpec(graph.check, (*_BASIC_CHECKS, "streams")),
}


def checks_for(operator: Operator, sources: Mapping[CheckName, bytes]) -> dict[CheckName, CheckSpec]:
    """Return an operator's checks by name, in running order: built-in ones, user-written ones, then the CUDA graph one.

    `sources` maps some user-written checks to source code that replaces theirs, such as the merge base's version.
    """
    checks = dict(CHECKS)
    for name in operator.checks:
        checks[name] = CheckSpec(partial(project_checks.check, name=name, source=sources.get(name)))
    # A broken capture spoils the process, so that check comes last.
    checks["graph"] = checks.pop("graph")
    return checks

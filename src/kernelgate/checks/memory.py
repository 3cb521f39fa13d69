"""The `memory` check: finds reads and writes just outside tensors, and results that were never written.

Every call runs between guard zones, with its fresh allocations filled with NaN. This check changes those fill bytes,
to see whether the results follow them.
"""

from collections.abc import Iterator

from ..backends.triton.interpreter.stray_loads import watching_stray_loads
from ..harness.guards import LARGE, FillBytes
from ..records.faults import FaultKind
from .call import KernelCall
from .trial import Fault, NotApplicable, Trial

# Each kind of fault, the fills that change only the memory that it reads, and words for that memory.
_FILL_FAULTS = (
    (FaultKind.READ_OUTSIDE, FillBytes(zones=LARGE), "the bytes just outside its tensors"),
    (FaultKind.NEVER_WRITTEN, FillBytes(allocations=LARGE), "what a fresh allocation happened to hold"),
)


def check(trial: Trial) -> Iterator[Fault]:
    """Yield a fault if the kernel reads or writes out of bounds, or if its results depend on uninitialised memory.

    It is called again with other bytes in the padding around its tensors and in its fresh allocations.
    """
    first = trial.first_call
    if trial.unguarded_reason:
        raise NotApplicable(trial.unguarded_reason)
    second = trial.prepare_call(fills=FillBytes(zones=LARGE, allocations=LARGE))
    assert second.guards is not None
    with watching_stray_loads(second.guards.is_in_guard_zone, second.guards.record_load):
        second.forward().backward().finish()

    writes = max(first.stray_writes, second.stray_writes, key=len)
    if writes:
        severity = {"bytes": second.guards.stray_bytes}
        yield Fault(FaultKind.WRITE_OUTSIDE, f"it wrote {', '.join(writes)}", severity=severity)
    if second.stray_reads:
        yield Fault(FaultKind.READ_OUTSIDE, f"it read {', '.join(second.stray_reads)}")
    if writes or second.stray_reads:
        return

    if not trial.is_right:
        if trial.answer.find_differences(trial.actual, trial.select_judged_results(second)):
            yield _diagnose_difference(trial, second, "")
    elif detail := trial.describe_errors(second):
        yield _diagnose_difference(trial, second, detail)
    else:
        yield from _check_without_guards(trial)


def _check_without_guards(trial: Trial) -> Iterator[Fault]:
    """Call the kernel without the padding that catches out-of-bounds access, and yield a fault if it is then wrong.

    That padding costs time between launches, in which a race could hide.
    """
    call = trial.run(fills=None)
    if detail := trial.describe_errors(call):
        yield Fault(FaultKind.WRONG_WITHOUT_GUARDS, detail, call, qualifier="(a race, or a far stray read)")


def _diagnose_difference(trial: Trial, call: KernelCall, detail: str) -> Fault:
    """Return a fault that says why `call`, made with other bytes in unused memory, differed from the first call.

    Further calls change only the bytes around the tensors, which shows an out-of-bounds read, or only those in fresh
    allocations, which shows unwritten memory. If neither matters, it is a race. `detail` is added to the message.
    """
    ending = f"; {detail}" if detail else ""
    for kind, fills, memory in _FILL_FAULTS:
        seen = trial.select_judged_results(trial.run(fills=fills))
        if changed := trial.answer.find_differences(trial.actual, seen):
            return Fault(kind, f"{', '.join(changed)} changes with {memory}{ending}", call)
    return Fault(FaultKind.RACE, f"an identical call gave another answer{ending}", call)

"""Reads and writes just outside tensors, and results that were never written.

Every call runs between guard zones, with its allocations poisoned. This one changes the poison, to see what follows it.
"""

from collections.abc import Iterator

from ..backends.triton.interpreter.loads import watching_loads
from ..harness.guards import LARGE, Fills
from .trial import Fault, NotApplicable, Trial


def check(trial: Trial) -> Iterator[Fault]:
    first = trial.ordinary
    if trial.unguarded_because:
        raise NotApplicable(trial.unguarded_because)
    second = trial.begin(fills=Fills(zones=LARGE, allocations=LARGE))
    assert second.guards is not None
    with watching_loads(second.guards.is_stray, second.guards.note_load):
        second.forward().backward().finish()

    if writes := max(first.stray_writes, second.stray_writes, key=len):
        yield Fault(
            "write outside a tensor", f"it wrote {', '.join(writes)}", severity={"bytes": second.guards.stray_bytes}
        )
    if second.stray_reads:
        yield Fault("read outside a tensor", f"it read {', '.join(second.stray_reads)}")
    if writes or second.stray_reads:
        return

    if trial.is_right:
        if not (detail := trial.objection(second)):
            # Guards cost time between launches, in which a race could hide.
            if detail := trial.objection(plain := trial.run(fills=None)):
                yield Fault("wrong only without guard zones (a race, or a far stray read)", detail, plain)
            return
    elif not trial.answer.tells_apart(trial.actual, trial.shown(second)):
        return
    else:
        detail = ""
    suspects = {
        "read outside a tensor": (Fills(zones=LARGE), "the bytes just outside its tensors"),
        "memory never written": (Fills(allocations=LARGE), "what a fresh allocation happened to hold"),
    }
    for kind, (fills, source) in suspects.items():
        if differing := trial.answer.tells_apart(trial.actual, trial.shown(trial.run(fills=fills))):
            yield Fault(kind, f"{', '.join(differing)} changes with {source}; {detail}".removesuffix("; "), second)
            return
    yield Fault("race", f"an identical call gave another answer; {detail}".removesuffix("; "), second)

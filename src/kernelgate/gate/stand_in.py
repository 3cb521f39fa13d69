"""Judges the change's values by the base's kernel, for a case that has no reference."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..compare.outputs import samples_differ
from ..execution.pool import WorkerSlot
from ..records.case import Acceptance, Case
from ..records.requests import Judge, Observe, Sample
from ..records.result import NOT_CHECKED, Reason, Result
from ..records.tree import Tree


def against_the_base(slot: WorkerSlot, old: Case, new: Case, seed: int, base: Tree) -> Result:
    """Give the base's kernel the change's inputs, and compare. A skip or an error says why that cannot be done."""
    observed = slot.run(Observe(new, seed))
    if observed.answer is not None:
        judged = slot.run(Judge(old, seed, observed.answer), base).result
        is_the_bases_fault = any(each.kind == "exception" for each in judged.findings)
        return (
            replace(judged, verdict="error", reason=judged.reason or Reason.BROKEN_AT_BASE)
            if is_the_bases_fault
            else judged
        )
    if observed.result.reason != Reason.TOO_LARGE:
        return replace(observed.result, verdict="error")
    theirs, ours = (
        slot.run(Sample(replace(case, mode=case.mode or "forward"), seed), tree)
        for case, tree in ((old, base), (new, None))
    )
    if not (theirs.answer and ours.answer):
        return replace((ours if theirs.answer else theirs).result, verdict="error")
    if samples_differ(theirs.answer.values, ours.answer.values):
        return replace(ours.result, verdict="failed", message="a sample of its output is over 5% from the base's")
    return replace(ours.result, message="it is too large to send to the base, so only a sample was compared")


def with_the_bases_word(head: Result, judged: Result, acceptances: Sequence[Acceptance]) -> Result:
    """Add to a result that lets the change pass what the base's kernel says of its values."""

    def saying(words: str) -> str:
        return "\n".join(filter(None, [words, *(it for it in head.message.splitlines() if it != NOT_CHECKED)]))

    if judged.verdict == "passed":
        reason = Reason.BASE_STOOD_IN if head.reason == Reason.NO_REFERENCE else head.reason
        words = "its values were checked against the base's kernel, and not against a reference"
        return replace(head, reason=reason, message=saying(f"{words}\n{judged.message}".strip()))
    if judged.verdict == "failed":
        if reasons := [it.reason for it in acceptances if it.op == head.op and "checks" in it.weakens]:
            return replace(head, message=saying(f"{NOT_CHECKED}, and differ from the base's: accepted ({reasons[0]})"))
        faults = [each for each in judged.findings if each.verdict == "failed"]
        lines = [
            "its values differ from the base's kernel, which stands in for the reference",
            *([each.message for each in faults] or [judged.message]),
            f'if that is intended, add [[accept]] with op = "{head.op}", weakens = ["checks"] and a reason',
        ]
        return replace(
            head,
            verdict="failed",
            reason=Reason.DIFFERS_FROM_BASE,
            message="\n".join(lines),
            findings=head.findings + faults,
        )
    if judged.reason == Reason.BROKEN_AT_BASE or judged.verdict == "skipped":
        return head
    why = f"it has no reference, and the base's kernel could not stand in: {judged.message}"
    return replace(head, verdict="undecided", reason=Reason.BASE_UNUSABLE, message=why)

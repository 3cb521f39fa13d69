"""Turns a case's safe sizes into the findings of the `offsets` check, and compares them with the base's."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..records.case import Case
from ..records.faults import FaultKind, describe_fault
from ..records.result import Finding, Reason, Result
from ..records.safe_sizes import LARGEST_SIZE_TRIED, OFFSETS_CHECK, GrowthEnd, SafeSize, format_elements
from .case import Rules, how_to_accept, with_new_verdict
from .values import add_findings

# A tensor of up to this many bytes fits on a common GPU, such as an H100.
_BYTES_OF_A_GPU = 80 << 30
_KINDS = {GrowthEnd.OVERFLOW: FaultKind.OFFSET_OVERFLOW, GrowthEnd.GRID: FaultKind.GRID_TOO_LARGE}
_ADVICE = {
    GrowthEnd.OVERFLOW: "cast the index with `.to(tl.int64)` before the arithmetic, or refuse such sizes",
    GrowthEnd.GRID: "spread that dimension over axis 0 of the grid or a loop, or refuse such sizes",
}


def apply_safe_sizes(case: Case, result: Result, sizes: Sequence[SafeSize], seeks_overflows: bool) -> Result:
    """Return a result with a case's safe sizes, and failed if they are below the manifest's `max_elements`.

    Without that promise, `seeks_overflows` fails any overflow in tensors that fit on a GPU.
    """
    promised = case.operator.max_elements
    findings = []
    if promised:
        below = [size for size in sizes if size.elements < promised]
        findings += _describe_faults(below, f"`max_elements` promises {format_elements(promised)}", promised)
    elif seeks_overflows:
        fitting = [size for size in sizes if size.end is GrowthEnd.OVERFLOW and size.next_bytes <= _BYTES_OF_A_GPU]
        why = "such a tensor fits on a GPU; if callers never pass one, say so with `max_elements`"
        findings += _describe_faults(fitting, why, LARGEST_SIZE_TRIED)
    findings = findings or [Finding(OFFSETS_CHECK, "passed")]
    for size in sizes:
        if size.end is GrowthEnd.UNKNOWN and size.elements < (promised or LARGEST_SIZE_TRIED):
            why = f"{size.dimension} could not be grown past {format_elements(size.elements)} elements: {size.detail}"
            findings.append(_describe_unknown_size(case, why))
    return replace(add_findings(result, findings), safe_sizes=list(sizes))


def apply_unknown_size(case: Case, result: Result, attempt: Result) -> Result:
    """Return a result which says that its case's safe sizes were not worked out, as the `attempt` to do so tells."""
    if attempt.reason != Reason.NOT_APPLICABLE:
        finding = _describe_unknown_size(case, f"its safe size could not be worked out: {attempt.message}")
    else:
        # A promise that nothing could check is worth a word, but does not block kernels in other languages for good.
        reason = Reason.SIZE_UNKNOWN if case.operator.max_elements else Reason.NOT_APPLICABLE
        finding = Finding(OFFSETS_CHECK, "skipped", attempt.message, reason=reason)
    return add_findings(result, [finding])


def find_lowered_sizes(head: Sequence[SafeSize], base: Sequence[SafeSize], ceiling: int | None) -> list[SafeSize]:
    """Return the head's safe sizes below `ceiling` that end in a fault where the base has none."""
    faults = [size for size in head if size.is_fault and (ceiling is None or size.elements < ceiling)]
    return [size for size in faults if _is_new_fault(size, base)]


def fail_as_lowered(result: Result, lowered: Sequence[SafeSize], rules: Rules) -> Result:
    """Fail a result because the change lowers these safe sizes of its case, unless that is accepted."""
    if accepted := rules.acceptance_reason(result.op, "checks"):
        lowest = format_elements(min(size.elements for size in lowered))
        explanation = f"accepted ({accepted}): it is now safe only up to {lowest} elements"
        return with_new_verdict(result, result.verdict, Reason.ACCEPTED, explanation)
    why = f"the base is safe at that size; {how_to_accept(result.op, 'checks')}"
    findings = [replace(finding, age="new") for finding in _describe_faults(lowered, why, LARGEST_SIZE_TRIED)]
    others = [finding for finding in result.findings if (finding.check, finding.verdict) != (OFFSETS_CHECK, "passed")]
    if result.reason == Reason.FAILS_AT_BASE:
        others = [replace(finding, age="old") if finding.verdict == "failed" else finding for finding in others]
    return add_findings(replace(result, findings=others), findings)


def _is_new_fault(fault: SafeSize, base: Sequence[SafeSize]) -> bool:
    """Return whether the base is known not to have a fault that the head has along one dimension.

    That is so if the base is safe at that size. Where the base refuses the size or lacks the dimension, an overflow is
    new if no call of the base's overflows as early.
    """
    for old in base:
        if old.dimension != fault.dimension:
            continue
        if fault.next_elements <= old.elements:
            return True
        if old.end is not GrowthEnd.REFUSED:
            return False
    may_overflow = [old for old in base if old.end in (GrowthEnd.OVERFLOW, GrowthEnd.UNKNOWN)]
    return fault.end is GrowthEnd.OVERFLOW and all(fault.next_elements <= old.elements for old in may_overflow)


def _describe_faults(sizes: Sequence[SafeSize], why_it_matters: str, wanted_elements: int) -> list[Finding]:
    """Return a failed finding for each kind of fault among these sizes, which tells of the lowest of that kind."""
    findings = []
    for end, kind in _KINDS.items():
        faults = [size for size in sizes if size.end is end]
        if not faults:
            continue
        lowest = min(faults, key=lambda size: size.elements)
        qualifier = f"above {format_elements(lowest.elements)} elements"
        message = describe_fault(kind, qualifier, f"{lowest.detail}\n  {_ADVICE[end]}\n  {why_it_matters}")
        severity = {f"times too small, along {size.dimension}": wanted_elements / size.elements for size in faults}
        findings.append(Finding(OFFSETS_CHECK, "failed", message, kind=kind, qualifier=qualifier, severity=severity))
    return findings


def _describe_unknown_size(case: Case, why: str) -> Finding:
    """Return the finding for a size that kernelgate could not work out. That blocks if the manifest promises one."""
    reason = Reason.UNMEASURED if case.operator.max_elements else Reason.SIZE_UNKNOWN
    return Finding(OFFSETS_CHECK, "skipped", why, reason=reason)

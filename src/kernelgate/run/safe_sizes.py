"""Chooses the cases that get the `offsets` check, and has a worker without a GPU grow them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..judging.commands import get_command_rules
from ..judging.safe_sizes import apply_safe_sizes, apply_unknown_size
from ..judging.values import add_findings
from ..manifest.selection import size_sort_key
from ..records.case import Case, is_dtype_key, without_hardware_requirements
from ..records.requests import FindSafeSizes, Reply
from ..records.result import Finding, Reason, Result
from ..records.safe_sizes import OFFSETS_CHECK, SafeSize
from ..records.targets import DEFAULT_TARGET
from ..records.tree import Tree
from .testbed import Testbed


def pick_cases_to_grow(cases: Iterable[Case]) -> list[Case]:
    """Return each operator's smallest and largest correctness case, and a few more that have its other options.

    The cases between them grow into the same calls. Those with a size of 0 or 1 are picked only if they must be.
    """
    cases_by_op = defaultdict(list)
    for case in cases:
        if case.kind == "correctness" and not case.test_file:
            cases_by_op[case.operator.name].append(case)
    return [case for alike in cases_by_op.values() for case in _pick_of_one_operator(alike)]


def list_ids_to_grow(testbed: Testbed, cases: Sequence[Case], checks: Collection[str] | None) -> set[str]:
    """Return the ids of the `cases` that get the `offsets` check: all if `checks` names it, or by default a few."""
    if checks is not None:
        return {case.id for case in cases if OFFSETS_CHECK in checks}
    ops = {case.operator.name for case in cases}
    picked = {case.id for case in pick_cases_to_grow(case for case in testbed.cases if case.operator.name in ops)}
    # A problem of `verify` promises no size but its own.
    return {case.id for case in cases if case.id in picked and not case.submission}


def check_offsets(
    testbed: Testbed,
    slot: WorkerSlot,
    case: Case,
    result: Result,
    tree: Tree | None,
    grown: Reply[list[SafeSize]] | None,
) -> Result:
    """Return the result of a case's other checks with that of `offsets` added. It must list the launched kernels.

    `grown` is the reply of `find_safe_sizes`, if the case has been grown already.
    """
    if result.has_raised or not (result.findings or result.reason == Reason.NOT_APPLICABLE):
        return result
    if waiver := case.find_waiver(OFFSETS_CHECK, testbed.device):
        message = f"waived: {waiver.reason}"
        waived = Finding(OFFSETS_CHECK, "skipped", message, excuse=waiver.reason, reason=Reason.WAIVED)
        return add_findings(result, [waived])
    if any(finding.reason == Reason.AFTER_FAILURE for finding in result.findings):
        held_back = Finding(OFFSETS_CHECK, "skipped", "an earlier check failed first", reason=Reason.AFTER_FAILURE)
        return add_findings(result, [held_back])
    if not result.launched:
        message = "it launches none of the project's Triton kernels"
        return apply_unknown_size(case, result, testbed.result(case, "skipped", message, reason=Reason.NOT_APPLICABLE))
    reply = grown or find_safe_sizes(testbed, slot, case, tree)
    result = replace(result, seconds=round(result.seconds + reply.result.seconds, 3))
    if reply.answer is None:
        return apply_unknown_size(case, result, reply.result)
    return apply_safe_sizes(case, result, reply.answer, get_command_rules(testbed.plan.command).seeks_overflows)


def find_safe_sizes(testbed: Testbed, slot: WorkerSlot, case: Case, tree: Tree | None) -> Reply[list[SafeSize]]:
    """Have a case grown in Triton's interpreter, with the code in `tree` or else the work tree's."""
    request = FindSafeSizes(without_hardware_requirements(case), testbed.seed)  # the device has met them
    if testbed.pool.is_interpreted:
        return slot.run(request, tree)
    return slot.run_as(DEFAULT_TARGET, request, tree)


def _pick_of_one_operator(cases: list[Case]) -> list[Case]:
    """Return the smallest and the largest case, and then whichever adds the most options, until each has occurred."""
    ordered = sorted(cases, key=lambda case: (size_sort_key(case), case.id))
    has_tiny_size, _ = size_sort_key(ordered[0])
    largest = [case for case in ordered if size_sort_key(case)[0] == has_tiny_size][-1]
    picked = {case.id: case for case in (ordered[0], largest)}

    names = {name for case in cases for name in case.params}
    options = {case.id: _list_options(case, names) for case in cases}
    missing = set().union(*options.values()).difference(*(options[case_id] for case_id in picked))
    while missing:
        best = max(ordered, key=lambda case: len(options[case.id] & missing))
        picked[best.id] = best
        missing -= options[best.id]
    return list(picked.values())


def _list_options(case: Case, names: Iterable[str]) -> set[tuple[str, object]]:
    """Return what may choose a case's code besides its sizes and dtypes: flags, words, and which `names` it passes."""
    options: set[tuple[str, object]] = set()
    for name in names:
        value = case.params.get(name)
        if isinstance(value, bool | str) and not is_dtype_key(name):
            options.add((name, repr(value)))
        else:
            options.add((name, name in case.params))
    return options

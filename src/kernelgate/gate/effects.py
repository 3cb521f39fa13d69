"""Finds edits to input makers, references and checks that weaken the gate, by running the base's cases on the head.

Throughout, `old` is the base's version of a case and `new` the head's. The *judges* of an operator are its reference,
its `truth`, its comparer and the project's own checks.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..judging.case import is_unusable
from ..judging.faults import is_no_worse
from ..judging.plan import Duty
from ..records.case import Case, Operator, rename_arguments
from ..records.requests import Check, DigestOutputs
from ..records.result import Reason, Result
from ..records.tree import Footprint, Usage
from ..run.timing import point_of, verify_values
from ..shortening import join_some
from .context import GateContext
from .fingerprints import find_changed_inputs, find_changed_metadata
from .impact import find_edited_input_source, has_edited_data_files
from .weakening import CaseWeakening, Weakening

_UNTRIED_JUDGES = CaseWeakening("checks", "judged by changed code, which the base could not run", is_certain=False)
_UNTRIED_INPUTS = CaseWeakening(
    "inputs", "given inputs by a changed maker, which the base could not run", is_certain=False
)


def find_weakenings_by_running(context: GateContext) -> list[Weakening]:
    """List the ways in which edits to input makers, references or checks have made cases easier to pass.

    They are found by running the head's kernel with the base's inputs, reference and checks, for each case whose own
    may have changed.
    """
    testbed = context.testbed
    # Any function that a test calls may make a found case's inputs or its answers, so each of those is suspect.
    suspects = [(old, new) for old, new in _list_case_pairs(context) if new.found_in or _is_suspect(context, old, new)]

    def examine(slot: WorkerSlot, pair: tuple[Case, Case]) -> tuple[Case, list[CaseWeakening]]:
        """Return the head's case of a (base, head) pair, with the ways in which the change made it easier to pass."""
        old, new = pair
        own_result = testbed.results.get(new.id)
        if own_result and own_result.verdict in ("failed", "error"):  # which blocks the change anyway
            return new, []
        examine_case = _examine_found_case if new.found_in else _examine_declared_case
        return new, list(examine_case(context, slot, old, new))

    case_ids = defaultdict(list)
    for kind in ("correctness", "perf"):
        pairs = [(old, new) for old, new in suspects if new.kind == kind]
        for case, weakenings in testbed.map_on_workers(
            "comparing inputs and judges", examine, pairs, alone=kind == "perf"
        ):
            for weakening in weakenings:
                case_ids[case.operator.name, weakening].append(case.id)
    return [weakening.for_cases(op, sorted(ids)) for (op, weakening), ids in case_ids.items()]


def find_change_to_judges(context: GateContext, old: Case, new: Case) -> str:
    """Return the file, or "the manifest", whose edit may alter a case's reference, comparer or checks. Else ""."""

    def judge_paths(operator: Operator) -> list[str | None]:
        """List the import paths of the functions that judge an operator's outputs: references, comparer and checks."""
        own_checks = [operator.checks.get(name) for name in old.operator.checks]
        return [operator.reference, operator.truth, operator.comparer, *own_checks]

    if judge_paths(old.operator) != judge_paths(new.operator):
        return "the manifest"
    if file := _find_changed_dependency(context, new, lambda footprint: footprint.judges):
        return file
    return find_edited_input_source(context.base, new) if new.has_reference else ""


def _list_case_pairs(context: GateContext) -> list[tuple[Case, Case]]:
    """List the base's and the head's version of each case that both have and this shard runs.

    Of perf cases that differ only in being forward or backward, one is listed.
    """
    pairs = {}
    for planned in context.plan:
        case = planned.case
        is_run_here = planned.duty in (Duty.CHECK, Duty.COMPARE) and case.id in context.testbed.owed
        if is_run_here and planned.at_base and not case.test_file:
            pairs[case.kind, point_of(case) if case.mode else case.id] = planned.at_base, case
    return list(pairs.values())


def _is_suspect(context: GateContext, old: Case, new: Case) -> bool:
    """Return whether the change may have altered how a case's inputs are made or how its outputs are judged.

    An edited data file counts, since that code may read it. `old` is the base's case and `new` the head's.
    """
    if has_edited_data_files(context.base) and not context.base.trouble:
        return True
    return _has_changed_input_maker(context, old, new) or bool(find_change_to_judges(context, old, new))


def _has_changed_input_maker(context: GateContext, old: Case, new: Case) -> bool:
    """Return whether the change edits a case's parameters, or code that may make its inputs."""
    if (old.operator.inputs, old.params) != (new.operator.inputs, new.params):
        return True
    changed_file = _find_changed_dependency(context, new, lambda footprint: footprint.inputs)
    return bool(changed_file or find_edited_input_source(context.base, new))


def _find_changed_dependency(context: GateContext, case: Case, part_of: Callable[[Footprint], Usage]) -> str:
    """Return a changed file that one part of a case's code reads, runs or imports, or "" if there is none.

    `part_of` picks that part, such as the input maker or the reference, from the trace of the case's operator.
    """
    footprint = context.survey.footprints.get(case.operator.name)
    if not footprint:  # it could depend on any file
        return next(iter(context.base.edits), "")
    cause = context.survey.impact.find_traced_cause(part_of(footprint))
    return cause.file if cause else ""


def _examine_found_case(context: GateContext, slot: WorkerSlot, old: Case, new: Case) -> Iterator[CaseWeakening]:
    """Yield the ways in which the change made a case recorded from a test or script easier to pass.

    They show when the head's kernel fails the base's reference or checks. `old` is the base's version of the case and
    `new` the head's.
    """
    if context.base.trouble:
        return
    yield from _run_base_checks(context, slot, old, new)
    if new.kind == "correctness":
        yield from _run_base_case(context, slot, old, new, changed_inputs=[], has_edited_code=False)


def _examine_declared_case(context: GateContext, slot: WorkerSlot, old: Case, new: Case) -> Iterator[CaseWeakening]:
    """Yield the ways in which edits to its input maker, reference or checks made a manifest case easier to pass.

    The two sides' inputs are compared, and the head's kernel is put to the base's reference and checks. `old` is the
    base's version of the case and `new` the head's.
    """
    base_side = context.base_side
    maker_changed = _has_changed_input_maker(context, old, new)
    judges_changed = bool(find_change_to_judges(context, old, new))
    if context.base.trouble:
        yield _UNTRIED_JUDGES if judges_changed else _UNTRIED_INPUTS
        return
    yield from _run_base_checks(context, slot, old, new)

    before, after = base_side.fingerprint_inputs(slot, old, new)
    if after.answer is None:  # the case's own result says why
        return
    if before.answer is None:
        if is_unusable(before.result) and (maker_changed or judges_changed):
            yield _UNTRIED_INPUTS if maker_changed else _UNTRIED_JUDGES
        return
    base_digests = rename_arguments(before.answer, base_side.find_renamed_arguments(slot, new.operator.name))
    other_metadata = find_changed_metadata(base_digests, after.answer)
    if new.kind == "perf" and other_metadata:  # the two sides would be timed on different work
        yield CaseWeakening("inputs", f"given different inputs ({join_some(other_metadata, 5)})")
        return

    changed_inputs = find_changed_inputs(base_digests, after.answer)
    if not changed_inputs:
        may_judge_otherwise = judges_changed or has_edited_data_files(context.base)
        if not may_judge_otherwise or _has_identical_outputs(context, slot, old, new):
            return
        if not old.has_reference and not new.has_reference:  # the base's kernel has judged these values already
            return
    yield from _run_base_case(context, slot, old, new, changed_inputs, maker_changed or judges_changed)


def _has_identical_outputs(context: GateContext, slot: WorkerSlot, old: Case, new: Case) -> bool:
    """Call both kernels, and return whether their outputs and gradients agree in every bit."""
    seed = context.testbed.seed
    before, after = slot.run(DigestOutputs(old, seed), context.base.tree), slot.run(DigestOutputs(new, seed))
    return before.answer is not None and before.answer == after.answer


def _run_base_case(
    context: GateContext, slot: WorkerSlot, old: Case, new: Case, changed_inputs: list[str], has_edited_code: bool
) -> Iterator[CaseWeakening]:
    """Run the head's kernel on the base's inputs, and yield a record if that shows the case got easier to pass.

    It did if the base's reference newly rejects the values, or if the arguments named in `changed_inputs` now leave
    more outputs for which zeros would pass. If the input maker or reference is known to be edited (`has_edited_code`),
    a base that cannot be run gives an uncertain record. `old` and `new` are the base's and the head's case.
    """
    testbed = context.testbed
    if old.find_waiver("accuracy", testbed.device):
        return
    result = context.base_side.judge_on_base_inputs(slot, old, new)
    if result.verdict == "passed":
        own_result = testbed.results.get(new.id)
        if changed_inputs and own_result and _count_tested_tensors(own_result) < _count_tested_tensors(result):
            yield CaseWeakening("inputs", f"given different inputs ({join_some(changed_inputs, 5)}), which test less")
        return
    if result.verdict == "skipped" or result.reason == Reason.BROKEN_AT_BASE:
        return
    if is_unusable(result):
        if has_edited_code:
            yield _UNTRIED_JUDGES
        return
    if _is_failure_old(result, verify_values(testbed, slot, old, context.base.tree)):
        return
    fault = next((str(finding.kind) for finding in result.findings if finding.kind), "it raised an exception")
    if changed_inputs:
        yield CaseWeakening("inputs", f"given different inputs, and wrong on the base's ({fault})")
    else:
        judge = "reference and comparer" if old.has_reference else "kernel"
        yield CaseWeakening("checks", f"not accepted by the base's {judge} ({fault})")


def _run_base_checks(context: GateContext, slot: WorkerSlot, old: Case, new: Case) -> Iterator[CaseWeakening]:
    """Yield a record for each custom check that the change edits and whose old version the head's kernel fails.

    The edit then made the case easier to pass, unless the base's kernel fails that version as badly. `old` is the
    base's version of the case and `new` the head's.
    """
    if new.kind != "correctness":
        return
    base, seed = context.base, context.testbed.seed
    footprint = context.survey.footprints.get(new.operator.name)
    files_by_module = footprint.judges.imported if footprint else {}
    for name, path in old.operator.checks.items():
        file = files_by_module.get(path.partition(":")[0])
        if name not in new.operator.checks:  # comparing the manifests reports that
            continue
        if path == new.operator.checks[name] and file not in base.edits:
            continue
        if not file or not (base.root / file).is_file():
            yield CaseWeakening("checks", f"given another check as {name}")
            continue
        case = replace(new, operator=replace(new.operator, checks={name: path}), waive=old.waive)
        at_head = slot.run(Check(case, seed, [name], sources={name: (base.root / file).read_bytes()})).result
        if at_head.verdict not in ("failed", "error"):
            continue
        at_base = slot.run(Check(old, seed, [name]), base.tree).result
        if not _is_failure_old(at_head, at_base):
            yield CaseWeakening("checks", f"not accepted by the base's version of the check {name}")


def _count_tested_tensors(result: Result) -> float:
    """Count the output tensors that an accuracy check really tested: those for which all zeros would have failed.

    Returns NaN if the result judged no tensor.
    """
    findings = [finding for finding in result.findings if finding.check == "accuracy" and finding.tensor]
    if not findings:
        return math.nan
    return sum(finding.weak not in ("zeros", "exempt") for finding in findings)


def _is_failure_old(at_head: Result, at_base: Result) -> bool:
    """Return whether the base shares the head's error, or has each of the head's faults at least as badly."""
    if at_head.verdict == "error":
        return at_base.verdict == "error"
    return is_no_worse(at_head, at_base)

"""Plans a gate on one testbed: selects what must run, pairs each case with the base's, and gives it a duty."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ..execution.worker_slot import WorkerSlot
from ..judging.plan import PlannedCase, assign_duties
from ..manifest.selection import on_device
from ..records.case import OWN_TESTS, Case, Mode
from ..records.requests import DigestInputs
from ..records.tree import Tree
from ..run.testbed import Testbed
from .base_side import BaseSide
from .checkout import Base
from .context import GateContext
from .fingerprints import Digests
from .footprint_cache import FootprintCache
from .obstacles import ObstacleFinder
from .revisions import Revisions
from .survey import Survey
from .weakening import find_replaced_cases


def plan_gate(
    testbed: Testbed,
    base: Base,
    *,
    strict_because: str = "",
    repeat_command: str = "",
    affected: Mapping[str, str] | None = None,
    cache: FootprintCache | None = None,
) -> GateContext:
    """Plan the comparison of a change with its base, and return the `GateContext` from which it is carried out.

    It finds the code that each operator uses, and decides whether each case is skipped, imported, checked or timed.
    `affected` gives the operators and test files that must run, each with the reason, if the caller knows them already.
    `strict_because`, if set, says why failures that the base shares block too. `repeat_command` reruns the gate.
    `cache` has the footprints that earlier gates have traced.
    """
    # With a broken manifest, nobody knows what the base lacks, so no case may pass as new.
    revisions = Revisions((base.project or base.head).cases, base.head.cases)
    survey = Survey(testbed, base, revisions, cache)
    if affected is None:
        affected = survey.find_affected_units()
    _note_why_affected(testbed, affected)
    renamed_ids = _find_renamed_cases(testbed, base, _index_base_cases(survey, base, revisions))
    revisions = revisions.with_case_ids(renamed_ids)
    plan = _plan_cases(survey, base, revisions, affected)

    # An operator's first case is a correctness case if it has one, which is small.
    example_pairs = {}
    for planned in reversed(plan):
        if planned.at_base:
            example_pairs[planned.case.operator.name] = planned.at_base, planned.case
    return GateContext(
        testbed=testbed,
        base=base,
        revisions=revisions,
        survey=survey,
        affected=affected,
        plan=plan,
        obstacles=ObstacleFinder(survey, base),
        base_side=BaseSide(testbed, base.tree, example_pairs),
        strict_because=strict_because,
        repeat_command=repeat_command,
        machine_works=any(result.verdict == "passed" for result in testbed.results.values()),
    )


def _note_why_affected(testbed: Testbed, affected: Mapping[str, str]) -> None:
    """Add a remark to the report for each reason why operators or test files were selected."""
    by_reason = defaultdict(list)
    for unit, reason in affected.items():
        if reason:
            by_reason[reason].append(unit.removeprefix(f"{OWN_TESTS}/"))
    for reason, units in by_reason.items():
        testbed.notes.remarks.append(f"{', '.join(sorted(units))} ran: {reason}.")


def _index_base_cases(survey: Survey, base: Base, revisions: Revisions) -> dict[str, Case]:
    """Return the base's cases by id, preferring the version of each that runs on this device."""
    cases = sorted(map(revisions.with_head_targets, revisions.base_cases), key=lambda case: case.tier)
    if base.borrows_manifest:
        new_ops = {op for op in revisions.base if survey.is_new_operator(op, base.root)}
        cases = [case for case in cases if case.operator.name not in new_ops]
        cases = [case for case in cases if not (case.test_file and case.test_file.path in base.added)]
    return {case.id: case for case in (*reversed(cases), *on_device(cases, survey.testbed.device))}


def _find_renamed_cases(testbed: Testbed, base: Base, at_base: Mapping[str, Case]) -> dict[str, str]:
    """Map the id of each removed case to that of an added case with the same operator, mode and inputs."""
    if base.trouble:
        return {}
    declared = {case.id for case in base.head.cases}
    removed = [case for case in at_base.values() if case.id not in declared and testbed.device in case.devices]
    added = [case for case in testbed.cases if case.id not in at_base]
    shared_kinds = set(map(_operator_and_mode, removed)) & set(map(_operator_and_mode, added))

    def candidates(cases: Sequence[Case]) -> list[Case]:
        """Keep the cases, other than test files, whose operator and mode occur among both removed and added cases."""
        return [case for case in cases if _operator_and_mode(case) in shared_kinds and not case.test_file]

    old = _index_by_inputs(testbed, candidates(removed), base.tree)
    new = _index_by_inputs(testbed, candidates(added), None)
    return {old[key]: new[key] for key in old.keys() & new.keys()}


def _operator_and_mode(case: Case) -> tuple[str, Mode | None]:
    """Return a case's operator name and the pass that it times, such as forward, or None if it times none."""
    return case.operator.name, case.mode


def _index_by_inputs(testbed: Testbed, cases: Sequence[Case], tree: Tree | None) -> dict[tuple[object, ...], str]:
    """Make each case's inputs in a tree, and return the case ids keyed by operator, mode and digests of the inputs."""

    def fingerprint(slot: WorkerSlot, case: Case) -> tuple[Case, Digests | None]:
        """Make a case's inputs on a worker, and return the case with their digests, or with None if that failed."""
        return case, slot.run(DigestInputs(case, testbed.seed), tree).answer

    ids: dict[tuple[object, ...], str] = {}
    for case, digests in testbed.map_on_workers("pairing renamed cases", fingerprint, cases, alone=True):
        if digests:
            ids[*_operator_and_mode(case), *sorted(digests.values())] = case.id
    return ids


def _plan_cases(survey: Survey, base: Base, revisions: Revisions, affected: Mapping[str, str]) -> list[PlannedCase]:
    """Decide for each case whether it is skipped, imported, checked or timed, and which version of it the base runs."""
    testbed, at_base = survey.testbed, _index_base_cases(survey, base, revisions)
    old_operators = {case.operator.name for case in at_base.values() if not case.test_file}
    backported = {}
    for case in testbed.cases:
        # The base has already failed to make a found call that it has no case for.
        if case.id not in at_base and case.operator.name in old_operators and not case.found_in:
            backported[case.id] = revisions.port_to_base(case)
    cases = [*testbed.cases, *_port_replaced_cases(testbed, base, revisions)]
    return assign_duties(cases, testbed.cases_elsewhere, affected, at_base, backported)


def _port_replaced_cases(testbed: Testbed, base: Base, revisions: Revisions) -> Iterator[Case]:
    """Yield the base's cases that the change replaces by others, rewritten to call the head's kernels.

    The head must pass them one last time, so that editing a case's sizes cannot hide a failure. `revisions` matches the
    two sides' operators and cases.
    """
    options = testbed.options
    is_first_shard = not options.shard or options.shard[0] == 1
    if not options.takes_whole_operators or not is_first_shard:
        return
    accepted = {entry.op for entry in base.new_acceptances if "cases" in entry.weakens}
    for op in revisions.base.keys() & (revisions.head.keys() - accepted):
        if options.ops and op not in options.ops:
            continue
        axes = revisions.renamed_axes[op]
        for case in find_replaced_cases(revisions.base[op], revisions.head[op], axes, testbed.device):
            if options.nightly or case.tier != "nightly":
                yield revisions.port_to_head(case)

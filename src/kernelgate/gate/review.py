"""Reports what a change does to the gate itself. That heads the report, and a weakening fails unless it is accepted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ..execution.worker_slot import WorkerSlot
from ..judging.case import how_to_accept, refused_weakening
from ..judging.plan import PlannedCase
from ..records.case import Case, Weakness
from ..records.result import Result
from ..report.advice import format_accept_entry
from ..report.formatting import format_count
from .context import GateContext
from .effects import find_change_to_judges, find_weakenings_by_running
from .files import Role
from .weakening import ARGUMENT_LISTS, Weakening, find_manifest_weakenings


def review_weakenings(context: GateContext) -> Iterator[Result]:
    """Find the ways in which the change makes its own checks easier to pass, and yield a result that blocks each.

    Examples are dropped cases and looser limits. One that an `[[accept]]` entry allows yields nothing. All of them, and
    the change's other edits to what is checked, are noted in the report.
    """
    base, notes = context.base, context.testbed.notes.review
    weakenings: list[Weakening] = []
    if not base.project:
        weakenings += _list_possibly_new_exceptions(context.plan)
    elif not base.borrows_manifest:
        weakenings += _compare_manifests(context)
        weakenings += find_weakenings_by_running(context)
        notes.extend(_describe_changed_judges(context))
        yield from _refuse_newly_unguarded(context)
    notes.extend(_describe_other_changes(context))
    yield from refuse_weakenings(context, weakenings)


def refuse_weakenings(context: GateContext, weakenings: Sequence[Weakening]) -> Iterator[Result]:
    """Yield blocking results for `weakenings`, the ways in which a change makes its checks easier to pass.

    There is one for each operator and kind of weakening that no `[[accept]]` entry allows. Each weakening is also noted
    in the report, accepted or not.
    """
    refused = defaultdict(list)
    for weakening in weakenings:
        verb = "is" if weakening.is_certain else "may be"
        heading = f"The gate {verb} weakened for {weakening.op}: {_describe_weakening(weakening)}"
        if reason := context.rules.acceptance_reason(weakening.op, weakening.kind):
            heading += f". Accepted: {reason}"
        else:
            refused[weakening.op, weakening.kind].append(weakening)
        context.testbed.notes.review.insert(0, heading)
    for (op, kind), group in refused.items():
        lines = []
        for weakening in group:
            verb = "weakens" if weakening.is_certain else "may weaken"
            lines.append(f"this change {verb} the gate: {_describe_weakening(weakening)}")
        lines.append(how_to_accept(op, kind))
        yield _build_refusal(context, op, kind, lines, any(weakening.is_certain for weakening in group))


def _compare_manifests(context: GateContext) -> Iterator[Weakening]:
    """Yield each way in which the head's manifest asks less of a selected operator than the base's does."""
    testbed, revisions = context.testbed, context.revisions
    ops = [op for op in revisions.base if not testbed.options.ops or op in testbed.options.ops]
    renamed_arguments = _find_renamed_arguments(context, ops)
    for op in ops:
        # An adopted file that the change deletes is judged by running it, and not as a dropped case.
        base_cases = [case for case in revisions.base[op] if not _is_deleted_adopted_file(context, case)]
        head_cases = revisions.head.get(op, [])
        yield from find_manifest_weakenings(
            op, base_cases, head_cases, revisions.renamed_axes[op], renamed_arguments.get(op, {})
        )


def _find_renamed_arguments(context: GateContext, ops: Sequence[str]) -> dict[str, dict[str, str]]:
    """Map the old names of renamed arguments to the new ones, for each of `ops` where a rename could mislead.

    Those are the operators whose manifest settings that list arguments, such as `mutates`, differ from the base's.
    """
    revisions = context.revisions
    if context.base.trouble:
        return {}

    def has_other_argument_lists(op: str) -> bool:
        """Return whether the change edits an operator's settings that list arguments, such as `mutates`."""
        old, new = revisions.base[op][0].operator, revisions.head[op][0].operator
        return any(getattr(old, key) != getattr(new, key) for key in ARGUMENT_LISTS)

    def find_renamed(slot: WorkerSlot, op: str) -> tuple[str, dict[str, str]]:
        """Return an operator's name with a map from the base's names of its renamed arguments to the head's."""
        return op, context.base_side.find_renamed_arguments(slot, op)

    suspects = [op for op in ops if op in revisions.head and has_other_argument_lists(op)]
    return dict(context.testbed.map_on_workers("pairing renamed arguments", find_renamed, suspects))


def _is_deleted_adopted_file(context: GateContext, case: Case) -> bool:
    """Return whether a case of the base stands for one of the project's own pytest files, which the change deletes."""
    file = case.test_file
    return file is not None and file.is_adopted and not (context.base.work_tree / file.path).exists()


def _list_possibly_new_exceptions(plan: Sequence[PlannedCase]) -> Iterator[Weakening]:
    """Yield a "may be easier to pass" record for each operator whose cases have `xfail`, `waive` or `loosen`.

    These settings excuse a case from checks. This is for a base whose manifest is broken, so that nobody can tell
    whether they are new.
    """
    case_ids = defaultdict(list)
    for planned in plan:
        case = planned.case
        if case.xfail or case.waive or case.loosen:
            case_ids[case.operator.name].append(case.id)
    what = "given exceptions that the base's broken manifest may not have"
    for op, ids in case_ids.items():
        yield Weakening(op, "checks", what, ids, is_certain=False)


def _refuse_newly_unguarded(context: GateContext) -> Iterator[Result]:
    """Yield a failure if the change adds paths to `[[unguarded]]` without an `[[accept]]` entry for each.

    That list in the manifest names the files whose kernels need no test. Each addition is also noted in the report.
    """
    base = context.base
    assert base.project
    known = {pattern for entry in base.project.unguarded for pattern in entry.paths}
    accepted = {pattern: entry.reason for entry in base.new_acceptances for pattern in entry.paths}
    listed = [pattern for entry in base.head.unguarded for pattern in entry.paths]
    refused = []
    for pattern in listed:
        if pattern in known:
            continue
        heading = f"The gate is weakened: {pattern} is listed as unguarded"
        if pattern in accepted:
            heading += f". Accepted: {accepted[pattern]}"
        else:
            refused.append(pattern)
        context.testbed.notes.review.insert(0, heading)
    if refused:
        lines = [
            f"this change weakens the gate: it lists {', '.join(refused)} as unguarded",
            f"if that is intended, add to the manifest:\n{format_accept_entry(paths=refused)}",
        ]
        yield _build_refusal(context, "unguarded", "cases", lines, is_certain=True)


def _describe_changed_judges(context: GateContext) -> Iterator[str]:
    """Yield a line for the report for each declared operator whose reference, comparer or checks may have changed."""
    revisions = context.revisions
    for op in context.survey.footprints.keys() & revisions.base.keys():
        old, new = revisions.base[op][0], revisions.head[op][0]
        if new.found_in:
            continue
        if source := find_change_to_judges(context, old, new):
            yield f"The reference, comparer or checks of {op} may have changed, with {source}"


def _describe_other_changes(context: GateContext) -> Iterator[str]:
    """Yield report lines on edits to the test setup that need no approval, such as renames and new baselines.

    They also cover replaced cases, removed benchmarks, changed dependency pins and accepted slowdowns.
    """
    base, revisions = context.base, context.revisions
    for old, new in revisions.renamed_operators.items():
        yield f"{old} is renamed to {new}"
    for op, axes in revisions.renamed_axes.items():
        for old, new in axes.items():
            yield f"The axis {old} of {op} is renamed to {new}"
    declared = {case.id for case in base.head.cases}
    replaced = [planned.case.id for planned in context.plan if planned.case.id not in declared]
    if replaced:
        yield f"Replaced by others, and run one last time: {format_count(len(replaced), 'case')}, such as {replaced[0]}"
    if base.project:
        for script in base.project.benchmarks:
            if script not in base.head.benchmarks:
                yield f"The benchmark {script} no longer gives sizes to time"
    if baselines := base.paths_with_role(Role.BASELINE):
        yield f"Baselines changed: {', '.join(baselines)}; this gate reads the base's"
    pin_files = context.survey.files_with_changed_pins
    if pin_files and not base.python:
        yield f"Dependency pins changed in {', '.join(pin_files)}, so the stored baseline decides"
    for entry in base.new_acceptances:
        if entry.up_to:
            limits = ", ".join(f"{name} +{limit:g}" for name, limit in entry.up_to.items())
            yield f"{entry.op} may get worse by up to {limits}: {entry.reason}"


def _build_refusal(context: GateContext, op: str, kind: Weakness, lines: list[str], is_certain: bool) -> Result:
    """Build the result that blocks a change for making an operator's checks easier to pass without approval.

    `kind` says what was relaxed, and `lines` is the message. The result is failed if `is_certain`, and otherwise
    undecided. It carries the command that repeats the run.
    """
    result = refused_weakening(op, kind, context.testbed.environment.hardware, "\n".join(lines), is_certain)
    return replace(result, repeat=context.repeat_command)


def _describe_weakening(weakening: Weakening) -> str:
    """Return a phrase like "3 cases dropped, such as ID" for one way in which a change relaxes the checks."""
    return f"{format_count(len(weakening.case_ids), 'case')} {weakening.what}, such as {weakening.case_ids[0]}"

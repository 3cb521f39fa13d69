"""Says what a change does to the gate itself. That heads the report, and a weakening fails unless it is accepted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..judging.case import refused_weakening
from ..judging.plan import Duty, Owed
from ..records.case import Case, Weakness
from ..records.result import Result
from ..report.wording import counted
from ..run.options import gate_command
from .context import Context
from .effects import Effects
from .files import Role
from .revisions import Revisions
from .weakening import ARGUMENT_LISTS, Weakening, in_the_manifest


def review(context: Context, revisions: Revisions, plan: Sequence[Owed]) -> Iterator[Result]:
    """Yield a result for each kind of weakening of an operator that the change does not accept."""
    base, lines = context.base, context.testbed.notes.review
    weakenings: list[Weakening] = []
    if not base.project:
        weakenings += _exceptions_of_unknown_age(plan)
    elif not base.borrows_manifest:
        weakenings += _in_the_manifest(context, revisions)
        effects = Effects(context)
        weakenings += effects.weakenings([owed for owed in plan if owed.duty in (Duty.CHECK, Duty.COMPARE)])
        for op in context.survey.footprints.keys() & revisions.base.keys():
            old, new = revisions.base[op][0], revisions.head[op][0]
            if not new.found_in and (where := effects.judges_changed(old, new)):
                lines.append(f"The reference, comparer or checks of {op} may have changed, with {where}")
        yield from _newly_unguarded(context)
    lines += _other_changes(context, revisions, plan)
    yield from refusals(context, weakenings)


def _in_the_manifest(context: Context, revisions: Revisions) -> Iterator[Weakening]:
    testbed = context.testbed
    ops = [op for op in revisions.base if not testbed.options.ops or op in testbed.options.ops]

    def names_other_arguments(op: str) -> bool:
        old, new = (cases[op][0].operator for cases in (revisions.base, revisions.head))
        return any(getattr(old, key) != getattr(new, key) for key in ARGUMENT_LISTS)

    def is_declared(case: Case) -> bool:
        """An adopted file that the change deletes is judged by running it, and not as a dropped case."""
        file = case.test_file
        return not (file and file.is_adopted) or (context.base.work_tree / file.path).exists()

    def find_renamed(slot: WorkerSlot, op: str) -> tuple[str, dict[str, str]]:
        return op, context.base_side.renamed_arguments(slot, op)

    suspects = [op for op in ops if op in revisions.head and names_other_arguments(op) and not context.base.trouble]
    renamed = dict(testbed.each("pairing renamed arguments", find_renamed, suspects))
    for op in ops:
        axes, arguments = revisions.renamed_axes[op], renamed.get(op, {})
        yield from in_the_manifest(
            op, list(filter(is_declared, revisions.base[op])), revisions.head.get(op, []), axes, arguments
        )


def _exceptions_of_unknown_age(plan: Sequence[Owed]) -> Iterator[Weakening]:
    excused = defaultdict(list)
    for case in (owed.case for owed in plan if owed.case.xfail or owed.case.waive or owed.case.loosen):
        excused[case.operator.name].append(case.id)
    for op, ids in excused.items():
        yield Weakening(
            op, "checks", "given exceptions that the base's broken manifest may not have", ids, is_certain=False
        )


def _newly_unguarded(context: Context) -> Iterator[Result]:
    base = context.base
    assert base.project
    known = {pattern for entry in base.project.unguarded for pattern in entry.paths}
    accepted = {pattern: entry.reason for entry in base.new_acceptances for pattern in entry.paths}
    added = [pattern for entry in base.head.unguarded for pattern in entry.paths if pattern not in known]
    for pattern in added:
        heading = f"The gate is weakened: {pattern} is listed as unguarded"
        if pattern in accepted:
            heading += f". Accepted: {accepted[pattern]}"
        context.testbed.notes.review.insert(0, heading)
    if refused := [pattern for pattern in added if pattern not in accepted]:
        paths = ", ".join(f'"{pattern}"' for pattern in refused)
        lines = [
            f"this change weakens the gate: it lists {', '.join(refused)} as unguarded",
            f"if that is intended, add to the manifest: [[accept]] with paths = [{paths}] and a reason",
        ]
        yield _refusal(context, "unguarded", "cases", lines, is_certain=True)


def _other_changes(context: Context, revisions: Revisions, plan: Sequence[Owed]) -> Iterator[str]:
    base = context.base
    yield from (f"{old} is renamed to {new}" for old, new in revisions.renamed.items())
    for op, axes in revisions.renamed_axes.items():
        yield from (f"The axis {old} of {op} is renamed to {new}" for old, new in axes.items())
    declared = {case.id for case in base.head.cases}
    if replaced := [owed.case.id for owed in plan if owed.case.id not in declared]:
        yield f"Replaced by others, and run one last time: {counted(len(replaced), 'case')}, such as {replaced[0]}"
    for script in base.project.benchmarks if base.project else ():
        if script not in base.head.benchmarks:
            yield f"The benchmark {script} no longer gives sizes to time"
    if paths := base.having(Role.BASELINE):
        yield f"Baselines changed: {', '.join(paths)}; this gate reads the base's"
    if (paths := context.survey.changed_pins) and not base.python:
        yield f"Dependency pins changed in {', '.join(paths)}, so the stored baseline decides"
    for entry in (entry for entry in base.new_acceptances if entry.up_to):
        limits = ", ".join(f"{name} +{limit:g}" for name, limit in entry.up_to.items())
        yield f"{entry.op} may get worse by up to {limits}: {entry.reason}"


def refusals(context: Context, weakenings: Sequence[Weakening]) -> Iterator[Result]:
    """Note each weakening in the review, and yield a result for each kind that the change does not accept."""
    refused = defaultdict(list)
    for each in weakenings:
        reason = context.rules.accepts(each.op, each.kind)
        heading = f"The gate {'is' if each.is_certain else 'may be'} weakened for {each.op}: {_describe(each)}"
        context.testbed.notes.review.insert(0, f"{heading}. Accepted: {reason}" if reason else heading)
        if not reason:
            refused[each.op, each.kind].append(each)
    for (op, kind), found in refused.items():
        lines = [
            f"this change {'weakens' if it.is_certain else 'may weaken'} the gate: {_describe(it)}" for it in found
        ]
        lines.append(
            f'if that is intended, add to the manifest: [[accept]] with op = "{op}", weakens = ["{kind}"] and a reason'
        )
        yield _refusal(context, op, kind, lines, any(each.is_certain for each in found))


def _refusal(context: Context, op: str, kind: Weakness, lines: list[str], is_certain: bool) -> Result:
    result = refused_weakening(op, kind, context.testbed.environment.hardware, "\n".join(lines), is_certain)
    return replace(result, repeat=gate_command(context.testbed.options))


def _describe(weakening: Weakening) -> str:
    return f"{counted(len(weakening.case_ids), 'case')} {weakening.what}, such as {weakening.case_ids[0]}"

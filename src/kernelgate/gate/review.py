"""Says what a change does to the gate itself. That heads the report, and a weakening fails unless it is accepted."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..records.result import Reason, Result
from ..run.target import Target
from .checkout import Base
from .effects import Effects
from .files import Role
from .plan import Duty, Owed
from .revisions import Revisions
from .survey import Survey
from .weakening import Weakening, in_the_manifest


def review(target: Target, base: Base, revisions: Revisions, survey: Survey, plan: Sequence[Owed]) -> Iterator[Result]:
    """Yield a result for each kind of weakening of an operator that the change does not accept."""
    weakenings: list[Weakening] = []
    lines = target.notes.review
    if not base.project:
        weakenings += _exceptions_of_unknown_age(plan)
    elif not base.borrows_manifest:
        for op in (op for op in revisions.base if not target.options.ops or op in target.options.ops):
            weakenings += in_the_manifest(
                op, revisions.base[op], revisions.head.get(op, []), revisions.renamed_axes[op]
            )
        effects, running = Effects(target, base, survey), [it for it in plan if it.duty in (Duty.CHECK, Duty.COMPARE)]
        weakenings += effects.weakenings(running)
        for op in survey.footprints.keys() & revisions.base.keys():
            if where := effects.judges_changed(revisions.base[op][0], revisions.head[op][0]):
                lines.append(f"The reference, comparer or checks of {op} may have changed, with {where}")
    lines += _other_changes(base, revisions)
    yield from _refusals(target, base, weakenings)


def _exceptions_of_unknown_age(plan: Sequence[Owed]) -> Iterator[Weakening]:
    excused = defaultdict(list)
    for case in (owed.case for owed in plan if owed.case.xfail or owed.case.waive or owed.case.loosen):
        excused[case.operator.name].append(case.id)
    for op, ids in excused.items():
        yield Weakening(
            op, "checks", "given exceptions that the base's broken manifest may not have", ids, is_certain=False
        )


def _other_changes(base: Base, revisions: Revisions) -> Iterator[str]:
    yield from (f"{old} is renamed to {new}" for old, new in revisions.renamed.items())
    for op, axes in revisions.renamed_axes.items():
        yield from (f"The axis {old} of {op} is renamed to {new}" for old, new in axes.items())
    if paths := base.having(Role.BASELINE):
        yield f"Baselines changed: {', '.join(paths)}; this gate reads the base's"
    if (paths := base.having(Role.PINS)) and not base.python:
        yield f"Dependency pins changed in {', '.join(paths)}, so the stored baseline decides"
    for entry in (entry for entry in base.new_acceptances if entry.up_to):
        limits = ", ".join(f"{name} +{limit:g}" for name, limit in entry.up_to.items())
        yield f"{entry.op} may get worse by up to {limits}: {entry.reason}"


def _refusals(target: Target, base: Base, weakenings: Sequence[Weakening]) -> Iterator[Result]:
    refused = defaultdict(list)
    for each in weakenings:
        reasons = [it.reason for it in base.new_acceptances if it.op == each.op and each.kind in it.weakens]
        heading = f"The gate {'is' if each.is_certain else 'may be'} weakened for {each.op}: {_describe(each)}"
        target.notes.review.insert(0, f"{heading}. Accepted: {reasons[0]}" if reasons else heading)
        if not reasons:
            refused[each.op, each.kind].append(each)
    for (op, kind), found in refused.items():
        lines = [
            f"this change {'weakens' if it.is_certain else 'may weaken'} the gate: {_describe(it)}" for it in found
        ]
        lines.append(
            f'if that is intended, add to the manifest: [[accept]] with op = "{op}", weakens = ["{kind}"] and a reason'
        )
        yield Result(
            f"{op}/weakens:{kind}",
            "correctness",
            op,
            {},
            target.environment.hardware,
            "failed" if any(each.is_certain for each in found) else "undecided",
            "\n".join(lines),
            reason=Reason.WEAKENED,
            repeat=shlex.join(["kernelgate", "gate", "--base", target.options.base]),
        )


def _describe(weakening: Weakening) -> str:
    count = len(weakening.case_ids)
    return f"{count} {'case' if count == 1 else 'cases'} {weakening.what}, such as {weakening.case_ids[0]}"

"""What a change does to the gate itself. It heads the report, and a weakening fails unless the change accepts it."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...change.weakening import Weakening, in_the_manifest
from ...manifest.selection import on_device
from ...records.case import Case
from ...records.result import Result
from ...runner.pool import Lane
from .base import Base
from .job import Job


def review(job: Job, base: Base, cases: list[Case]) -> None:
    revisions = base.revisions
    ops = [op for op in revisions.theirs if not job.selection.ops or op in job.selection.ops]
    weakenings = [each for op in ops for each in in_the_manifest(op, revisions.theirs[op], revisions.ours.get(op, []))]
    weakenings += _other_inputs(job, base, cases)

    for op in (op for op in ops if op in revisions.ours):
        old, new = revisions.theirs[op][0].operator, revisions.ours[op][0].operator
        if (old.reference, old.truth) != (new.reference, new.truth):
            job.review.append(f"{op} has another reference: {new.truth or new.reference}")
        elif files := revisions.changes_behind(new.reference, new.truth) & revisions.files.python:
            job.review.append(f"The reference of {op} may have changed, with {_names(job, files)}")
        if new.comparer and (files := revisions.changes_behind(new.comparer) & revisions.files.python):
            job.review.append(f"The comparer of {op} may have changed, with {_names(job, files)}")
    job.review += [f"{old} is renamed to {new}" for old, new in revisions.renamed.items()]
    if revisions.files.baselines:
        job.review.append(f"Baselines changed: {_names(job, revisions.files.baselines)}; this gate reads the base's")
    if revisions.files.pins and not base.tree.python:
        job.review.append(
            f"Dependency pins changed in {_names(job, revisions.files.pins)}, so the stored baseline decides"
        )
    for entry in base.new_acceptances:
        if entry.up_to:
            limits = ", ".join(f"{name} +{limit:g}" for name, limit in entry.up_to.items())
            job.review.append(f"{entry.op} may get worse by up to {limits}: {entry.reason}")
    _judge(job, base, weakenings)


def _judge(job: Job, base: Base, weakenings: list[Weakening]) -> None:
    refused = defaultdict(list)
    for each in weakenings:
        count = len(each.case_ids)
        text = f"{count} {'case' if count == 1 else 'cases'} {each.what}, such as {each.case_ids[0]}"
        reasons = [it.reason for it in base.new_acceptances if it.op == each.op and each.kind in it.weakens]
        job.review.insert(
            0, f"The gate is weakened for {each.op}: {text}" + (f". Accepted: {reasons[0]}" if reasons else "")
        )
        if not reasons:
            refused[each.op, each.kind].append(text)
    for (op, kind), texts in refused.items():
        advice = (
            f'if that is intended, add to the manifest: [[accept]] with op = "{op}", weakens = ["{kind}"] and a reason'
        )
        message = "\n".join([*(f"this change weakens the gate: {text}" for text in texts), advice])
        repeat = shlex.join(["kernelgate", "gate", "--base", job.arguments.base])
        job.record(
            Result(
                f"{op}/weakens:{kind}",
                "correctness",
                op,
                {},
                job.environment.hardware,
                "failed",
                message,
                repeat=repeat,
            )
        )


def _other_inputs(job: Job, base: Base, cases: list[Case]) -> Iterator[Weakening]:
    """Told by what the makers make, so that tidying one is no weakening."""
    revisions = base.revisions
    theirs = {case.id: case for case in on_device(revisions.base_cases, job.pool.device)}
    makers = {path for path in {case.operator.inputs for case in cases} if revisions.changes_behind(path)}
    suspects = [
        case
        for case in cases
        if case.id in theirs
        and not case.test_file
        and (case.operator.inputs in makers or case.operator.inputs != theirs[case.id].operator.inputs)
    ]

    def differing(lane: Lane, case: Case) -> tuple[Case, list[str]]:
        old = lane.run(job.task(theirs[case.id], "fingerprint"), base.tree).fingerprint
        new = lane.run(job.task(case, "fingerprint")).fingerprint
        # Where either maker fails, the case's own result says so.
        return case, [name for name in old | new if old.get(name) != new.get(name)] if old and new else []

    found = defaultdict(list)
    if suspects:
        job.pool.start(base.tree)
        job.progress.begin("comparing inputs", len(suspects))
        for case, names in job.pool.alone(differing, suspects):
            job.progress.advance()
            if names:
                found[case.operator.name, ", ".join(names[:5])].append(case.id)
    for (op, arguments), ids in found.items():
        yield Weakening(op, "inputs", f"given different inputs ({arguments})", sorted(ids))


def _names(job: Job, files: Iterable[Path]) -> str:
    return ", ".join(sorted(os.path.relpath(file, job.project.root) for file in files))

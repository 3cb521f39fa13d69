"""A gate's cases: those that the change can affect, checked, and then timed against the merge base."""

from pathlib import Path

from ...compare.acceptance import with_acceptances
from ...manifest.selection import on_device
from ...manifest.values import case_id
from ...records.baseline import Baseline
from ...records.case import Case
from ...records.result import BLOCKING, Result
from ...store import baselines
from .base import Base
from .checking import Checking
from .job import Job
from .pairing import Pairing
from .recompiling import note_recompiling
from .review import review
from .timing import measure_ceilings


def gate(job: Job, base: Base) -> None:
    cases = _affected(job, base)
    Checking(job).run([case for case in cases if case.kind == "correctness"])
    checked = {case.id for case in cases if case.kind == "correctness"}
    wrong_ops = {result.op for result in job.results if result.verdict in BLOCKING and result.id in checked}
    review(job, base, cases)

    timed = [case for case in job.missing(cases) if case.kind == "perf"]
    for case in timed:
        if case.operator.name in wrong_ops:
            job.record(Result.of(case, job.environment.hardware, "skipped", "its operator failed a correctness case"))
    if timed := [case for case in timed if case.operator.name not in wrong_ops]:
        at_base = on_device(base.revisions.base_cases, job.pool.device)
        stored_decides = bool(base.revisions.files.pins) and not base.tree.python
        pairing = Pairing(job, base.tree, at_base, timed, _stored(job, base), stored_decides)
        for case, result in pairing.results():
            job.record(with_acceptances(case, result, base.new_acceptances))
        pairing.note_discarded()
        note_recompiling(job, timed)
        measure_ceilings(job, timed)
    if job.takes_whole_operators:
        declared = {case.id for case in job.selection.pick(job.project.cases) if job.pool.device in case.devices}
        for case in on_device(job.selection.pick(base.revisions.base_cases), job.pool.device):
            if case.id not in declared and case.kind == "perf":
                message = "the base measures it, and this change does not"
                job.record(Result.of(case, job.environment.hardware, "missing", message))


def _affected(job: Job, base: Base) -> list[Case]:
    """Whoever names cases, pairs two environments or has changed nothing wants to see a run."""
    if job.arguments.all or job.arguments.case or base.tree.python or base.is_identical:
        return job.cases
    ops = {op for op in {case.operator.name for case in job.cases} if base.revisions.can_affect(op)}
    for case in job.cases:
        if case.operator.name not in ops:
            message = "not affected by this change; --all runs it"
            job.record(Result.of(case, job.environment.hardware, "skipped", message, not_affected=True))
    return [case for case in job.cases if case.operator.name in ops]


def _stored(job: Job, base: Base) -> Baseline:
    """The base's, as the change may have rewritten its own."""
    stored = baselines.load(Path(base.tree.root), job.environment)
    for case in base.revisions.base.cases if base.revisions.base else []:
        if case.id in stored and (name := base.revisions.renamed.get(case.operator.name)):
            stored[case_id(name, case.params, case.mode)] = stored[case.id]
    return stored

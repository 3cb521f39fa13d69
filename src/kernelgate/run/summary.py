"""Turns a run's state into the judged `Run` record from which all reports are made."""

import datetime
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from .. import backends
from ..errors import UsageError
from ..judging.run import judge_run
from ..manifest.selection import on_device
from ..records.case import Case
from ..records.notes import Note, Topic
from ..records.requests import StoreUse
from ..records.result import Gap, Reason, Result
from ..records.run import RUN_FORMAT, Environment, Run
from ..report import coverage
from .scope import describe_scope, find_scope_gaps
from .state import RunState
from .targets import find_uncompiled_cases

_STORE_REMARKS = {
    StoreUse.WAS_REFUSED: "Compiled kernels were not shared, as a worker cannot write to the store.",
    StoreUse.GOT_NO_ANSWER: "Compiled kernels were not shared, as the store did not answer a worker.",
}


def summarize_finished_run(state: RunState) -> Run:
    """Judge a run that has come to its end, and return its record."""
    return _build_run(state, why_unfinished="")


def summarize_running_run(state: RunState) -> Run:
    """Return the record of a run that is still going. Its remaining cases are skipped, and it is never a pass."""
    placeholders, case_count = _skip_cases_without_result(state, "it is yet to run")
    done = case_count - len(placeholders)
    run = _build_run(state, f"it is still running, with {done} of {case_count} cases done")
    return replace(run, results=run.results + placeholders)


def summarize_aborted_run(state: RunState, error: BaseException, can_be_resumed: bool) -> Run:
    """Return the record of a run that `error` ended early. Its remaining cases are skipped, and it is never a pass."""
    placeholders, case_count = _skip_cases_without_result(state, "the run broke off before it had a result")
    when = "before it had any case"
    if case_count:
        when = f"after {case_count - len(placeholders)} of {case_count} cases"
    run = _build_run(state, f"the run broke off {when}")
    advice = []
    if isinstance(error, Exception):
        advice.append(f"It broke off with: {error}")
    if can_be_resumed and not isinstance(error, UsageError):
        advice.append("The same command with --resume runs the rest.")
    advice += state.options.notes_on_abort
    by_topic = run.notes_by_topic + [Note(Topic.SUMMARY, text) for text in advice]
    return replace(run, notes=run.notes + advice, notes_by_topic=by_topic, results=run.results + placeholders)


def _build_run(state: RunState, why_unfinished: str) -> Run:
    """Judge the results so far, and return the run's record. `why_unfinished` is empty if the run has ended."""
    environment, *other_environments = _list_environments(state)
    cases = state.cases.all
    results = []
    for testbed in state.testbeds:
        results += _sort_like_cases(testbed.results.values(), cases)
    scope = describe_scope(state.options, state.project, cases, environment.device, state.was_stopped_by_exit_first)
    gaps = [*_collect_gaps(state), *find_scope_gaps(scope)]
    plan = state.plan
    if why_unfinished:
        # This gap says how many cases are still owed, so the plan need not list them too.
        gaps.insert(0, Gap(why_unfinished, Reason.NO_RESULT))
        plan = replace(plan, cases={})
    shard = state.shard
    is_whole = not (why_unfinished or shard or scope.is_cut_short)
    judgement = judge_run(plan, results, gaps, is_whole)
    reasons = judgement.reasons
    if shard:
        reasons = [*reasons, f"only shard {shard.number} of {shard.count}; `kernelgate merge` judges the whole"]
    return Run(
        format=RUN_FORMAT,
        command=state.options.command,
        verdict=judgement.verdict,
        reasons=reasons,
        gaps=judgement.gaps,
        notes=_collect_notes(state),
        notes_by_topic=[remark for remark in state.notes.remarks if isinstance(remark, Note)],
        review=list(dict.fromkeys(state.notes.review)),
        commit=state.head.commit,
        subject=state.head.subject,
        branch=state.head.branch,
        committed=state.head.time,
        scope=scope,
        dirty=state.head.is_dirty,
        ceilings=state.notes.ceilings.get(environment.hardware),
        timeline=state.timeline.spans,
        coverage=state.notes.coverage or msgspec.UNSET,
        shard=shard or msgspec.UNSET,
        base=state.base,
        started=state.started.strftime("%Y-%m-%dT%H:%M:%SZ"),
        seconds=round((datetime.datetime.now(datetime.UTC) - state.started).total_seconds(), 1),
        seed=state.options.seed,
        environment=environment,
        other_environments=other_environments,
        results=results,
    )


def _collect_gaps(state: RunState) -> list[Gap]:
    """Return a list of notices of all that the run could not judge: its own, followed by those of its workers."""
    gaps = list(state.notes.gaps)
    for testbed in state.testbeds:
        gaps += [*testbed.pool.gaps, *find_uncompiled_cases(testbed)]
    return gaps


def _collect_notes(state: RunState) -> list[str]:
    """Return the lines of text for the notes section of a run's report, without duplicates.

    They are the remarks of the run and its workers, a summary of the code coverage, and counts of cluster incidents.
    """
    remarks = [remark.paragraph if isinstance(remark, Note) else remark for remark in state.notes.remarks]
    incidents: Counter[str] = Counter()
    for testbed in state.testbeds:
        remarks += list(testbed.pool.remarks)
        remarks += [remark for use, remark in _STORE_REMARKS.items() if use in testbed.pool.store_uses]
        incidents.update(testbed.pool.fleet.incidents)
    return [
        *dict.fromkeys(remarks),
        *coverage.summarise_coverage(state.notes.coverage),
        *(f"{incident} ({count}×)." for incident, count in incidents.items()),
    ]


def _skip_cases_without_result(state: RunState, message: str) -> tuple[list[Result], int]:
    """Return a "skipped" result with `message` for each test case that has no result on the current hardware.

    The list is returned together with the total number of cases on that hardware, finished or not.
    """
    environment = _list_environments(state)[-1]
    cases = on_device(state.cases.initial, environment.device)
    if state.shard:
        cases = [case for case in cases if case.id in state.shard.places]
    cases += on_device(state.cases.discovered, environment.device)
    finished = state.testbeds[-1].results if state.testbeds else {}
    placeholders = [
        Result.of(case, environment.hardware, "skipped", message, reason=Reason.NO_RESULT)
        for case in cases
        if case.id not in finished
    ]
    return placeholders, len(cases)


def _list_environments(state: RunState) -> list[Environment]:
    """Return each testbed's hardware and software, or one entry for unknown hardware if no testbed has opened."""
    if state.testbeds:
        return [testbed.environment for testbed in state.testbeds]
    return [Environment(state.options.device or backends.host_kind().name, "unknown hardware", "none")]


def _sort_like_cases(results: Iterable[Result], cases: Sequence[Case]) -> list[Result]:
    """Sort results into the order of `cases`. Those that belong to none of the cases come last."""
    positions: dict[str, int] = {}
    for position, case in enumerate(cases):
        positions.setdefault(case.id, position)
    return sorted(results, key=lambda result: positions.get(result.id, len(cases)))

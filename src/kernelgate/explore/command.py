"""Implements `kernelgate explore`: searches around each operator's cases for further cases that fail."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from ..adoption.driver.discovery import Discovery, add_adopted_cases
from ..errors import UsageError
from ..execution.worker_slot import WorkerSlot
from ..judging.search import find_search_gaps
from ..manifest.appending import append_cases
from ..manifest.selection import size_sort_key
from ..records.case import Case
from ..records.coverage import CallCoverage
from ..records.result import Gap, Reason, Result
from ..records.safe_sizes import OFFSETS_CHECK
from ..run.checking import build_check_request, check_pending_cases, run_check_request
from ..run.command_options import ExploreOptions
from ..run.covering import measure_coverage, report_coverage
from ..run.running import OpenRun, open_run
from ..run.safe_sizes import pick_cases_to_grow
from ..run.testbed import Testbed
from .attempts import Attempt, Outcome, find_outcome
from .search import CaseSearch


def explore(options: ExploreOptions) -> int:
    """Search each operator for failing cases, with --write add the finds to the manifest, and return the exit code."""
    if options.resume:
        raise UsageError("--resume: an exploration cannot be resumed; another --seed takes it further")
    with open_run(options) as run:
        found: dict[str, Case] = {}
        for testbed in run.testbeds():
            add_adopted_cases(run, Discovery(testbed))
            found |= {case.id: case for case in _explore_testbed(run, testbed, options.budget)}
        if options.write and found:
            append_cases(run.project, list(found.values()))
            run.notes.remarks.append(f"Cases added to {run.project.manifest.name}: {len(found)}.")
    return run.exit_code


def _explore_testbed(run: OpenRun, testbed: Testbed, budget: float) -> list[Case]:
    """Vary each operator's test cases for `budget` seconds in search of failures, and record the results in `run`.

    The cases run on the workers of `testbed`. Return those that are worth adding to the manifest, because they fail or
    reach new code.
    """
    testbed.owed.clear()  # each search owes the case that it starts from, and each failure that it finds
    cases_by_op = defaultdict(list)
    for case in testbed.cases:
        if not case.test_file:
            cases_by_op[case.operator.name].append(case)
    adopted = {op: cases for op, cases in cases_by_op.items() if cases[0].is_adopted}
    if adopted:
        _check_without_varying(run, testbed, adopted)

    reach_by_id = measure_coverage(testbed, testbed.cases)
    all_reaches = [reach_by_id[case.id] for case in testbed.cases if case.id in reach_by_id and not case.is_adopted]
    found: list[Case] = []
    for op, cases in cases_by_op.items():
        if op in adopted:
            continue
        testbed.progress.start_stage(f"exploring {op}", 1)
        start = _check_until_one_can_be_varied(run, testbed, cases, reach_by_id)
        _check_remaining_offsets(run, testbed, cases)
        if start:
            search = CaseSearch(testbed, start, cases, reach_by_id)
            run.record(search.run(budget))
            found += search.worth_keeping
            all_reaches += search.reaches
            run.notes.gaps.extend(find_search_gaps(search.tally))
            run.notes.remarks.append(_describe_outcomes(op, search.outcomes))
        testbed.progress.advance()
    report_coverage(testbed, all_reaches)
    return found


def _check_until_one_can_be_varied(
    run: OpenRun, testbed: Testbed, cases: list[Case], reach_by_id: Mapping[str, CallCoverage]
) -> Attempt | None:
    """Check an operator's cases from the smallest up, and return the first from which a search can start, or None.

    `reach_by_id` has the coverage of the cases that could be called. Each result is recorded in `run`.
    """

    def check(slot: WorkerSlot, case: Case) -> Result:
        """Run the checks that the options ask for on one case."""
        return run_check_request(testbed, slot, build_check_request(testbed, case))

    covered = [case for case in cases if case.id in reach_by_id]
    for case in sorted(covered, key=size_sort_key) or cases[:1]:
        testbed.owed.add(case.id)
        [result] = testbed.pool.map_shared(check, [case])
        run.record([result])
        attempt = Attempt(case, find_outcome(result), result, reach_by_id.get(case.id))
        if not attempt.can_be_varied:
            continue
        if attempt.reach:
            return attempt
        what = f"{result.op} was not explored, as none of its cases could be followed through its code"
        run.notes.gaps.append(Gap(what, Reason.NOT_JUDGED))
        return None
    what = f"{cases[0].operator.name} was not varied, as none of its cases gives a right answer to start from"
    run.notes.gaps.append(Gap(what, Reason.NOT_VARIED))
    return None


def _check_remaining_offsets(run: OpenRun, testbed: Testbed, cases: list[Case]) -> None:
    """Run `offsets` on those of an operator's cases that are picked for it and have not been checked yet."""
    if testbed.options.checks is not None and OFFSETS_CHECK not in testbed.options.checks:
        return

    def check(slot: WorkerSlot, case: Case) -> Result:
        """Run only `offsets` on one case."""
        return run_check_request(testbed, slot, replace(build_check_request(testbed, case), checks=[OFFSETS_CHECK]))

    remaining = [case for case in pick_cases_to_grow(cases) if case.id not in testbed.owed]
    testbed.owed.update(case.id for case in remaining)
    run.record(testbed.pool.map_shared(check, remaining))


def _describe_outcomes(op: str, outcomes: Counter[Outcome]) -> str:
    """Return the sentence that says how many cases the search of an operator has tried, and what became of them."""
    sentence = f"{op}: {outcomes[Outcome.CHECKED]} more cases were checked, of {outcomes.total()} that were tried"
    dropped = [outcome for outcome in Outcome if outcome is not Outcome.CHECKED and outcomes[outcome]]
    if dropped:
        sentence += f" ({', '.join(f'{outcomes[outcome]} {outcome.value}' for outcome in dropped)})"
    return f"{sentence}."


def _check_without_varying(run: OpenRun, testbed: Testbed, cases_by_op: dict[str, list[Case]]) -> None:
    """Check test cases that were captured from the project's own tests, and note in `run` that they were not explored.

    Their operators have no function that builds inputs from parameters, so the search cannot vary their inputs.
    """
    what = f"{', '.join(cases_by_op)} checked but not varied, for want of an input maker"
    run.notes.gaps.append(Gap(what, Reason.NOT_VARIED))
    all_cases = [case for cases in cases_by_op.values() for case in cases]
    testbed.owed.update(case.id for case in all_cases)
    run.record(check_pending_cases(testbed, all_cases))

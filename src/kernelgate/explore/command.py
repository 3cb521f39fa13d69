"""Implements `kernelgate explore`: searches around each operator's cases for further cases that fail."""

from collections import defaultdict

from ..adoption.driver.discovery import Discovery, add_adopted_cases
from ..errors import UsageError
from ..manifest.appending import append_cases
from ..records.case import Case
from ..records.coverage import CallCoverage
from ..records.result import Gap, Reason
from ..run.checking import check_pending_cases
from ..run.command_options import ExploreOptions
from ..run.covering import measure_coverage, report_coverage
from ..run.running import OpenRun, open_run
from ..run.testbed import Testbed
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
    all_reaches: list[CallCoverage] = []
    found: list[Case] = []
    for op, cases in cases_by_op.items():
        if op in adopted:
            continue
        testbed.progress.start_stage(f"exploring {op}", 1)
        search = CaseSearch(testbed, cases, reach_by_id)
        run.record(search.run(budget))
        testbed.progress.advance()
        found += search.worth_keeping
        all_reaches += search.reaches
        run.notes.remarks.append(
            f"{op}: {search.checked_count} more cases were checked, "
            f"and {search.refused_count} were refused or too slow."
        )
    report_coverage(testbed, all_reaches)
    return found


def _check_without_varying(run: OpenRun, testbed: Testbed, cases_by_op: dict[str, list[Case]]) -> None:
    """Check test cases that were captured from the project's own tests, and note in `run` that they were not explored.

    Their operators have no function that builds inputs from parameters, so the search cannot vary their inputs.
    """
    what = f"{', '.join(cases_by_op)} checked but not varied, for want of an input maker"
    run.notes.gaps.append(Gap(what, Reason.NOT_VARIED))
    all_cases = [case for cases in cases_by_op.values() for case in cases]
    testbed.owed.update(case.id for case in all_cases)
    run.record(check_pending_cases(testbed, all_cases))

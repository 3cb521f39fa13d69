"""Measures which lines and branches of their kernels and wrappers the cases reach."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..records.case import Case
from ..records.coverage import CallCoverage, Line
from ..records.requests import MeasureCoverage
from .testbed import Testbed

_ON_A_GPU = (
    "A GPU does not show what happens inside a kernel, so only wrappers and launches are covered; use --device cpu."
)


def is_cheap_to_call(case: Case) -> bool:
    """Return whether a case can be called many times: it is no file of tests, and declares no need for memory."""
    return not case.test_file and not any(needs.memory_gb for needs in case.requires)


def measure_coverage(testbed: Testbed, cases: Sequence[Case]) -> dict[str, CallCoverage]:
    """Call each case once, and return the code that it reached, by its id. A case that cannot be called is left out."""
    cases = [case for case in cases if is_cheap_to_call(case) and case.id not in testbed.ids_of_other_shards]
    replies = testbed.map_on_workers(
        "covering", lambda slot, case: slot.run(MeasureCoverage(case, testbed.seed)), cases, testbed.hint
    )
    return {reply.result.id: reply.answer for reply in replies if reply.answer}


def report_coverage(testbed: Testbed, reaches: Iterable[CallCoverage]) -> None:
    """Merge `reaches`, the code coverage of single calls, into the run's line-by-line report, kept in `testbed.notes`.

    It lists each source line of the functions that were entered, with what was reached and missed there, such as a
    branch. Any earlier report is replaced.
    """
    all_sites, reached_sites, source_lines = set(), set(), {}
    for reach in reaches:
        all_sites.update(reach.sites)
        reached_sites.update(reach.reached)
        for file, lines in reach.sources.items():
            source_lines.update({(file, number): text for number, text in lines.items()})

    reached, missed = defaultdict(list), defaultdict(list)
    for site in sorted(all_sites):
        file, number, what = site
        if site in reached_sites:
            reached[file, number].append(what)
        else:
            missed[file, number].append(what)

    coverage = testbed.notes.coverage
    coverage.clear()
    for (file, number), text in sorted(source_lines.items()):
        coverage.setdefault(file, []).append(Line(number, text, reached[file, number], missed[file, number]))
    if testbed.pool.kind.needs_gpu:
        testbed.notes.remarks.append(_ON_A_GPU)

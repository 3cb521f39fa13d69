"""Gathers what cases reach of their kernels and wrappers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..records.case import Case
from ..records.coverage import Line, Reach
from ..records.requests import Cover
from .testbed import Testbed

_ON_A_GPU = (
    "A GPU does not show what happens inside a kernel, so only wrappers and launches are covered; use --device cpu."
)


def is_callable_often(case: Case) -> bool:
    """Whether a case is an operator's, and does not need most of a device."""
    return not case.test_file and not any(needs.memory_gb for needs in case.requires)


def cover(testbed: Testbed, cases: Sequence[Case]) -> dict[str, Reach]:
    """Call each case once, and give what it reached by its id. A case that cannot be called is left out."""
    cases = [case for case in cases if is_callable_often(case) and case.id not in testbed.left_to_others]
    replies = testbed.each("covering", lambda slot, case: slot.run(Cover(case, testbed.seed)), cases, testbed.hint)
    return {reply.result.id: reply.answer for reply in replies if reply.answer}


def note_coverage(testbed: Testbed, reaches: Iterable[Reach]) -> None:
    """Put the lines of all the functions that these calls touched into the run, each with what it had reached."""
    reaches = list(reaches)
    reached = set().union(*(each.reached for each in reaches))
    by_line = defaultdict(list)
    for site in sorted(set().union(*(each.sites for each in reaches))):
        by_line[site[0], site[1], site in reached].append(site[2])
    texts = {
        (file, number): text
        for each in reaches
        for file, lines in each.sources.items()
        for number, text in lines.items()
    }
    testbed.notes.coverage.clear()
    for (file, number), text in sorted(texts.items()):
        line = Line(number, text, by_line[file, number, True], by_line[file, number, False])
        testbed.notes.coverage.setdefault(file, []).append(line)
    if testbed.pool.kind.needs_gpu:
        testbed.notes.remarks.append(_ON_A_GPU)

"""Finds the test functions that pass although the operators which they call give wrong results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec.structs import replace

from ...execution.pool import WorkerSlot
from ...execution.schedule import Hint
from ...manifest.test_files import as_case
from ...records.adoption import Falsification, FileRun, TestOutcome
from ...run.testbed import Testbed
from .batch import request_for

Wrong = Literal["scaled", "zeros"]
# A function that calls more operators than this tests a model, and is not tried.
_MOST_OPERATORS = 3


def weak_tests(testbed: Testbed, runs: Iterable[FileRun]) -> dict[str, Wrong]:
    """Give the grossest wrong result that each weak function lets by, in all its cases and for each operator."""
    by_function = defaultdict(list)
    for outcome in (outcome for ran in runs for outcome in ran.outcomes):
        by_function[outcome.function].append(outcome)
    # One that is skipped here might be the one that notices.
    candidates = [tests for tests in by_function.values() if all(test.has_passed for test in tests)]
    candidates = [tests for tests in candidates if 0 < len(_kernels(tests)) <= _MOST_OPERATORS]

    def examine(slot: WorkerSlot, tests: list[TestOutcome]) -> tuple[str, Wrong | None]:
        found: Wrong | None = None
        for wrong in ("scaled", "zeros"):
            if not all(_lets_by(testbed, slot, tests, Falsification(kernel, wrong)) for kernel in _kernels(tests)):
                break
            found = wrong
        return tests[0].function, found

    examined = testbed.each("looking for weak tests", examine, candidates, lambda tests: Hint(tests[0].function))
    return {function: wrong for function, wrong in sorted(examined) if wrong}


def _kernels(tests: Sequence[TestOutcome]) -> list[str]:
    return sorted({call.kernel for test in tests for call in test.calls})


def _lets_by(testbed: Testbed, slot: WorkerSlot, tests: Sequence[TestOutcome], falsification: Falsification) -> bool:
    calling = [test for test in tests if any(call.kernel == falsification.kernel for call in test.calls)]
    file = calling[0].calls[0].caller.test_file
    assert file
    was_falsified = False
    for batch in (calling[:1], calling[1:]):  # the first settles it for most
        if not batch:
            continue
        request = request_for(testbed, as_case(file, [testbed.device]), [test.id for test in batch])
        ran = slot.run(replace(request, falsification=falsification)).answer
        if not ran or len(ran.outcomes) < len(batch) or not all(outcome.has_passed for outcome in ran.outcomes):
            return False
        was_falsified |= any(outcome.was_falsified for outcome in ran.outcomes)
    return was_falsified

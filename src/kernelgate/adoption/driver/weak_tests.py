"""Finds the test functions that pass although the operators which they call give wrong results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec.structs import replace

from ...execution.schedule import SchedulingHint
from ...execution.worker_slot import WorkerSlot
from ...manifest.test_files import as_case
from ...records.adoption import Falsification, FileRun, TestOutcome
from ...run.testbed import Testbed
from .batch import Batch, make_request

# An operator's results made 5% too large, or all zeros.
WrongResult = Literal["scaled", "zeros"]
# A function that calls more operators than this tests a model, and is not tried.
_MAX_OPERATORS = 3


def find_weak_tests(testbed: Testbed, runs: Iterable[FileRun]) -> dict[str, WrongResult]:
    """Rerun passing tests with their operators' results made wrong, and return the test functions that still pass.

    `runs` are the test files' earlier outcomes. Each function's name maps to the worst error that it misses in all its
    parametrisations and for each operator: "scaled" for results 5% too large, or "zeros".
    """
    tests_by_function = defaultdict(list)
    for ran in runs:
        for outcome in ran.outcomes:
            tests_by_function[outcome.function].append(outcome)
    # A parametrisation that is skipped here might be the one that notices.
    candidates = [tests for tests in tests_by_function.values() if all(test.has_passed for test in tests)]
    candidates = [tests for tests in candidates if 0 < len(_list_called_operators(tests)) <= _MAX_OPERATORS]

    def try_wrong_results(slot: WorkerSlot, tests: list[TestOutcome]) -> tuple[str, WrongResult | None]:
        """Rerun one test function's tests on the worker `slot`, with their operators' results made wrong on purpose.

        Return the function's name, and the worst error that it misses: "zeros", "scaled" (5% too large) or None.
        """
        unnoticed: WrongResult | None = None
        for wrong in ("scaled", "zeros"):
            falsifications = [Falsification(kernel, wrong) for kernel in _list_called_operators(tests)]
            if not all(_pass_despite(falsification, tests, testbed, slot) for falsification in falsifications):
                break
            unnoticed = wrong
        return tests[0].function, unnoticed

    tried = testbed.map_on_workers(
        "looking for weak tests", try_wrong_results, candidates, lambda tests: SchedulingHint(tests[0].function)
    )
    return {function: wrong for function, wrong in sorted(tried) if wrong}


def _list_called_operators(tests: Sequence[TestOutcome]) -> list[str]:
    """Return the import paths of the operators that these tests call."""
    return sorted({call.kernel for test in tests for call in test.calls})


def _pass_despite(
    falsification: Falsification, tests: Sequence[TestOutcome], testbed: Testbed, slot: WorkerSlot
) -> bool:
    """Return whether all the tests that call an operator still pass when its results are made wrong."""
    calling = [test for test in tests if any(call.kernel == falsification.kernel for call in test.calls)]
    file = calling[0].calls[0].caller.test_file
    assert file
    was_falsified = False
    for some in (calling[:1], calling[1:]):  # the first test settles it for most functions
        if not some:
            continue
        request = make_request(testbed, Batch(as_case(file, [testbed.device]), [test.id for test in some]))
        ran = slot.run(replace(request, falsification=falsification)).answer
        if not ran or len(ran.outcomes) < len(some) or not all(outcome.has_passed for outcome in ran.outcomes):
            return False
        was_falsified |= any(outcome.was_falsified for outcome in ran.outcomes)
    return was_falsified

"""Lists the stages of a gate in the order in which they run.

A stage takes the context and yields results. Stages tell each other what they found through `testbed.results`, so the
caller must record one stage's results before it starts the next.
"""

from collections.abc import Callable, Iterator

from ..judging.plan import Duty
from ..manifest.selection import on_device
from ..records.result import Reason, Result
from .context import GateContext
from .correctness import check_correctness
from .fallback import fail_correctness_fallbacks, fail_perf_fallbacks
from .review import review_weakenings
from .safe_sizes import fail_lowered_safe_sizes
from .speed import compare_speed

GateStage = Callable[[GateContext], Iterator[Result]]


def skip_unaffected_cases(context: GateContext) -> Iterator[Result]:
    """Yield a skipped result for each case that the change cannot affect."""
    for planned in context.pending(Duty.NOTHING):
        yield from context.judge(planned, None, None)


def judge_imports(context: GateContext) -> Iterator[Result]:
    """Yield a result for each affected operator that runs only on another device, by whether it imports."""
    for planned in context.pending(Duty.IMPORT):
        yield from context.judge_import(planned)


def refuse_stale_builds(context: GateContext) -> Iterator[Result]:
    """Yield an undecided result for each case whose operator loads a stale built file, so that it is not run."""
    for planned in context.pending(Duty.CHECK, Duty.COMPARE):
        if stale := context.obstacles.find_at_head(planned.case.operator.name):
            yield context.testbed.result(planned.case, "undecided", stale.message, reason=stale.reason)


def report_dropped_perf_cases(context: GateContext) -> Iterator[Result]:
    """Yield a `missing` result for each perf case that the base's manifest has and the head's lacks."""
    testbed = context.testbed
    if not testbed.options.takes_whole_operators:
        return
    declared = {case.id for case in on_device(context.base.head.cases, testbed.device)}
    for case in on_device(testbed.options.selection.pick(context.revisions.base_cases), testbed.device):
        if case.kind == "perf" and case.id not in declared and case.id not in testbed.owed:
            message = "the base measures it, and this change does not"
            yield testbed.result(case, "missing", message, reason=Reason.DROPPED)


# These judge every planned case but the test files that must run.
GATE_STAGES: tuple[GateStage, ...] = (
    skip_unaffected_cases,
    judge_imports,
    refuse_stale_builds,
    check_correctness,
    fail_correctness_fallbacks,  # reads the results of check_correctness
    fail_lowered_safe_sizes,  # reads them too
    review_weakenings,  # spares the cases that have failed
    compare_speed,  # spares the operators that have failed
    fail_perf_fallbacks,  # reads the results of compare_speed
    report_dropped_perf_cases,
)
# These are for a testbed whose correctness cases have their results already.
SPEED_STAGES: tuple[GateStage, ...] = (skip_unaffected_cases, compare_speed)

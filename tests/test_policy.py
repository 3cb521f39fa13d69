"""Properties of the gate's policy, over any results that the two sides could give."""

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kernelgate.compare.verdict import conclude
from kernelgate.gate.plan import Duty, Owed
from kernelgate.gate.policy import Rules, is_no_worse, judge
from kernelgate.records.case import Callee, Case, Operator
from kernelgate.records.measurement import Summary
from kernelgate.records.result import Comparison, Finding, Reason, Result

CASE = Case("a/n:1", "correctness", Operator("a", Callee("k:f"), "r:f", "i:f"), {})
SEVERITIES = st.dictionaries(st.sampled_from("xy"), st.floats(0, 9))
FAULTS = st.builds(Finding, st.sampled_from(["accuracy", "layout"]), st.just("failed"), severity=SEVERITIES)
TESTS = st.lists(st.builds(Finding, st.sampled_from("tu"), st.sampled_from(["passed", "skipped"])), max_size=2)
REASONS = [None, Reason.CANNOT_LOAD, Reason.OUT_OF_MEMORY, Reason.MACHINERY_FAILED, Reason.RAISED_OUTSIDE]


def result(verdict, **details):
    return Result.of(CASE, "gpu", verdict, **details)


def compared(verdict):
    return result(verdict, comparisons=[Comparison("device_us", Summary.exactly(1), Summary.exactly(2), verdict, 0.03)])


FAILURES = st.builds(result, st.just("failed"), reason=st.sampled_from(REASONS), findings=st.lists(FAULTS, min_size=1))
ERRORS = st.builds(result, st.just("error"), reason=st.sampled_from([*REASONS, Reason.WRONG_CODE, Reason.NO_GRADIENTS]))
RESULTS = FAILURES | ERRORS | st.builds(result, st.sampled_from(["passed", "skipped"]), findings=TESTS)
TIMINGS = st.sampled_from(["unchanged", "improved", "regressed", "undecided"]).map(compared) | st.just(result("new"))
CASES = st.sampled_from([CASE, replace(CASE, test_file="t.py"), replace(CASE, mode_is_implied=True)])
OWED = st.builds(Owed, CASES, st.sampled_from([Duty.IMPORT, Duty.CHECK, Duty.COMPARE]), st.none() | st.just(CASE))
RULES = st.builds(Rules, st.just("gpu"), st.booleans(), st.just(()), st.booleans())


def passes(owed, base, head, rules):
    judged = judge(owed, base, head, rules)
    return conclude([result("passed"), *([judged] if judged else [])])[0] == "pass"


@settings(max_examples=600)
@given(OWED, RESULTS, RESULTS | TIMINGS, RULES)
def test_taking_a_result_away_never_gives_a_pass(owed, base, head, rules):
    assert not passes(owed, base, None, rules)
    assert passes(owed, base, head, rules) or not passes(owed, None, head, rules)


@given(OWED, st.none() | RESULTS, FAILURES)
def test_under_strict_every_failure_blocks(owed, base, head):
    assert judge(owed, base, head, Rules("gpu", strict=True)).verdict == "failed"


@given(st.lists(FAULTS, min_size=1), FAULTS)
def test_a_failure_is_no_worse_than_itself_and_one_more_fault_is_worse(faults, another):
    failure = result("failed", findings=faults)
    assert is_no_worse(failure, failure)
    assert not is_no_worse(result("failed", findings=[*faults, another]), failure)

"""Properties of the judge, over any plan, results and gaps that a command could give it."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.paths import REPOSITORY

from kernelgate.judging.case import Rules, judge_case, pick_worse_result
from kernelgate.judging.faults import is_no_worse
from kernelgate.judging.gaps import Gap, GapOutcome, outcome_of
from kernelgate.judging.plan import Duty, PlannedCase
from kernelgate.judging.run import exit_code, judge_run
from kernelgate.judging.values import apply_base_comparison
from kernelgate.records.case import Callee, Case, Operator, TestFile
from kernelgate.records.measurement import Summary
from kernelgate.records.plan import ChangedLine, Plan
from kernelgate.records.result import Comparison, Finding, Reason, Result

COMMANDS = ["adopt", "bisect", "calibrate", "compare", "correctness", "explore", "gate", "mutate", "perf", "watch"]
CASE = Case("a/n:1", "correctness", Operator("a", Callee("k:f"), "r:f", "i:f"), {})


def result(verdict, **details):
    return Result.of(CASE, "gpu", verdict, **details)


def compared(verdict):
    return result(verdict, comparisons=[Comparison("device_us", Summary.exactly(1), Summary.exactly(2), verdict, 0.03)])


CAUSES = st.sampled_from(list(Reason))
GAPS = st.builds(Gap, st.just("something"), CAUSES)
# Most are sound, or no run would be one step from passing.
VERDICTS = st.sampled_from(
    ["passed"] * 8 + ["unchanged"] * 4 + ["skipped", "new", "missing", "failed", "regressed", "error", "undecided"]
)
FINDINGS = st.builds(
    Finding,
    st.just("accuracy"),
    st.sampled_from(["passed", "passed", "skipped"]),
    tensor=st.just("output"),
    weak=st.sampled_from([None, None, "zeros"]),
    reason=st.just(Reason.NOT_APPLICABLE) | st.none() | CAUSES,
)
LINES = [ChangedLine("k.py", number, number) for number in (1, 2)]


@st.composite
def runs(draw, command):
    results = []
    for number in range(draw(st.integers(1, 4))):
        op = draw(st.sampled_from("ab"))
        details = {
            "reason": draw(st.none() | st.none() | CAUSES),
            "findings": draw(st.lists(FINDINGS, max_size=1)),
            "reached": {"k.py": draw(st.lists(st.sampled_from([1, 2])))},
        }
        kind, hardware = draw(st.sampled_from(["correctness", "perf"])), draw(st.sampled_from(["one", "other"]))
        results.append(Result(f"{op}/{number}", kind, op, {}, hardware, draw(VERDICTS), "", **details))
    plan = Plan(command, is_partial=draw(st.booleans()), requires_baseline=draw(st.booleans()))
    for each in results:
        plan.cases.setdefault(each.hardware, set()).add(each.id)
    plan.values, plan.speeds = draw(st.sets(st.sampled_from("ab"))), draw(st.sets(st.sampled_from("ab"), max_size=1))
    plan.lines = draw(st.lists(st.sampled_from(LINES), max_size=1))
    return plan, results, draw(st.lists(GAPS, max_size=1)), draw(st.booleans())


@pytest.mark.parametrize("command", COMMANDS)
@settings(max_examples=60)
@given(data=st.data())
def test_removing_a_result_or_adding_a_gap_never_gives_a_pass(command, data):
    plan, results, gaps, is_whole = data.draw(runs(command))
    verdict = judge_run(plan, results, gaps, is_whole).verdict
    for index in range(len(results)):
        assert judge_run(plan, results[:index] + results[index + 1 :], gaps, is_whole).verdict != "pass"
    for cause in Reason:
        with_a_gap = judge_run(plan, results, [*gaps, Gap("more", cause)], is_whole).verdict
        assert with_a_gap != "pass" or verdict == "pass"
        assert with_a_gap == "fail" or verdict != "fail"


@pytest.mark.parametrize("command", COMMANDS)
def test_a_cause_that_the_table_lacks_is_undecided(command):
    plan, sound = Plan(command, is_partial=True), result("passed")
    assert judge_run(plan, [sound]).verdict == "pass"
    assert judge_run(plan, [sound], [Gap("something", Reason("from a later release"))]).verdict == "undecided"
    assert judge_run(plan, [sound, result("skipped")]).verdict == "undecided"
    assert judge_run(plan, [result("passed", findings=[Finding("layout", "skipped")])]).verdict == "undecided"
    assert exit_code(command, "undecided") == 3


def test_the_manual_has_the_judges_table():
    words = {
        GapOutcome.QUIET: "passes",
        GapOutcome.LISTED: "listed",
        GapOutcome.UNDECIDED: "undecided",
        GapOutcome.FAILS: "fails",
    }
    page = (REPOSITORY / "docs/verdicts.md").read_text().partition("## Gaps")[2].partition("\n## ")[0]
    documented = {}
    for causes, in_a_gate, elsewhere in re.findall(r"^\| (`.*?) \|.*\| (.*?) \| (.*?) \|$", page, re.MULTILINE):
        documented |= dict.fromkeys(re.findall("`(.*?)`", causes), (in_a_gate, elsewhere))
    for cause in Reason:
        outcomes = [outcome_of(cause, plan) for plan in (Plan("gate"), Plan("gate", is_partial=True), Plan("perf"))]
        in_a_gate = words[outcomes[0]] if outcomes[0] is outcomes[1] else "undecided unless `--partial`"
        assert documented.get(cause, ("undecided", "undecided")) == (in_a_gate, words[outcomes[2]]), cause


@pytest.mark.parametrize(
    ("weak", "verdict"), [(["zeros", "exempt"], "undecided"), (["zeros", "scaled"], "pass"), (["exempt"], "pass")]
)
def test_a_tensor_for_which_zeros_always_pass_is_undecided(weak, verdict):
    results = [result("passed", findings=[Finding("accuracy", "passed", tensor="y", weak=each)]) for each in weak]
    assert judge_run(Plan("correctness"), results).verdict == verdict


@pytest.mark.parametrize(
    ("command", "results", "verdict"),
    [
        ("correctness", [], "undecided"),
        ("correctness", [result("passed"), result("error")], "undecided"),
        ("correctness", [result("failed"), result("error")], "fail"),
        ("mutate", [result("failed")], "undecided"),
        ("correctness", [result("skipped", reason=Reason.SKIPPED_BY_PROJECT)], "undecided"),
        ("correctness", [result("passed"), result("skipped", reason=Reason.REFERENCE_SKIPPED)], "pass"),
        ("gate", [result("passed"), result("skipped", reason=Reason.REFERENCE_SKIPPED)], "undecided"),
        ("correctness", [result("passed"), result("skipped", reason=Reason.NEEDS_GPU)], "pass"),
        ("correctness", [replace(result("passed"), op="b"), result("skipped", reason=Reason.NEEDS_GPU)], "undecided"),
    ],
)
def test_the_verdict_of_a_run(command, results, verdict):
    assert judge_run(Plan(command), results).verdict == verdict


SEVERITIES = st.dictionaries(st.sampled_from("xy"), st.floats(0, 9))
FAULTS = st.builds(Finding, st.sampled_from(["accuracy", "layout"]), st.just("failed"), severity=SEVERITIES)
TESTS = st.lists(st.builds(Finding, st.sampled_from("tu"), st.just("passed")), max_size=2)
# The reasons that the judge treats specially are drawn more often, and no reason is left out.
TROUBLES = [None, Reason.CANNOT_LOAD, Reason.OUT_OF_MEMORY, Reason.TIMED_OUT, Reason.MACHINERY_FAILED]
TROUBLES += [Reason.RAISED_OUTSIDE]
ERRORS = [*TROUBLES, Reason.WRONG_CODE, Reason.NO_GRADIENTS]
SKIPS = [Reason.NEEDS_GPU, Reason.REFERENCE_SKIPPED, Reason.SKIPPED_BY_PROJECT, Reason.KNOWN_FAILURE]
FAILURES = st.builds(
    result, st.just("failed"), reason=st.sampled_from(TROUBLES) | CAUSES, findings=st.lists(FAULTS, min_size=1)
)
UNSKIPPED = st.one_of(
    FAILURES,
    st.builds(result, st.just("error"), reason=st.sampled_from(ERRORS) | CAUSES),
    st.builds(result, st.just("passed"), findings=TESTS),
)
RESULTS = UNSKIPPED | st.builds(result, st.just("skipped"), reason=st.sampled_from(SKIPS) | CAUSES)
TIMINGS = st.sampled_from(["unchanged", "improved", "regressed", "undecided"]).map(compared) | st.just(result("new"))
FILES = [replace(CASE, test_file=TestFile("t.py", is_adopted=is_adopted)) for is_adopted in (False, True)]
CASES = st.sampled_from([CASE, *FILES, replace(CASE, mode_is_implied=True)])
DUTIES = st.sampled_from([Duty.IMPORT, Duty.CHECK, Duty.COMPARE])
OWED = st.builds(PlannedCase, CASES, DUTIES, st.none() | st.just(CASE), st.none() | st.just(CASE))
RULES = st.builds(Rules, st.just("gpu"), st.sampled_from(["", "strict"]), st.just(()), st.booleans())


def passes(owed, base, head, rules):
    judged = judge_case(owed, base, head, rules)
    return judge_run(Plan("gate"), [result("passed"), *([judged] if judged else [])]).verdict == "pass"


@settings(max_examples=600)
@given(OWED, RESULTS, RESULTS | TIMINGS, RULES)
def test_taking_one_sides_result_away_never_gives_a_pass(owed, base, head, rules):
    assert not passes(owed, base, None, rules)
    assert passes(owed, base, head, rules) or not passes(owed, None, head, rules)


@given(OWED, st.none() | RESULTS, FAILURES)
def test_under_strict_every_failure_blocks(owed, base, head):
    verdict = judge_case(owed, base, head, Rules("gpu", "strict")).verdict
    assert verdict == "failed" or (verdict, head.reason) == ("undecided", Reason.OUT_OF_MEMORY)


@given(st.sampled_from([Reason.TIMED_OUT, Reason.OUT_OF_MEMORY]), OWED, FAILURES, RULES)
def test_a_base_that_ran_out_of_time_or_memory_excuses_nothing(reason, owed, head, rules):
    assert not passes(owed, replace(head, reason=reason), head, rules)


# A shard that broke off leaves a placeholder, which any real result replaces.
REAL_RESULTS = (RESULTS | TIMINGS).filter(lambda drawn: drawn.reason != Reason.NO_RESULT)


@given(REAL_RESULTS, REAL_RESULTS, st.sampled_from([Plan("explore"), Plan("gate"), Plan("gate", is_partial=True)]))
def test_of_two_results_the_worse_stays_in_either_order(one, other, plan):
    verdicts = {judge_run(plan, [result("passed"), drawn]).verdict for drawn in (one, other)}
    gravest = min(verdicts, key=["fail", "undecided", "pass"].index)
    for kept in (pick_worse_result(one, other, plan), pick_worse_result(other, one, plan)):
        assert judge_run(plan, [result("passed"), kept]).verdict == gravest


def test_an_old_fault_stays_old_when_the_values_then_differ_from_the_bases():
    planned, rules = PlannedCase(CASE, Duty.CHECK, CASE), Rules("gpu")
    both_sides = result("failed", findings=[Finding("layout", "failed")])
    differing = result("failed", findings=[Finding("accuracy", "failed")])
    judged = apply_base_comparison(planned, judge_case(planned, both_sides, both_sides, rules), differing, rules)
    assert (judged.verdict, judged.reason) == ("failed", Reason.DIFFERS_FROM_BASE)
    assert [(finding.check, finding.age) for finding in judged.findings] == [("layout", "old"), ("accuracy", None)]


def test_a_skip_that_passes_does_not_hide_one_that_is_undecided():
    listed, undecided = (result("skipped", reason=reason) for reason in (Reason.NEEDS_GPU, Reason.UNSUPPORTED))
    assert pick_worse_result(listed, undecided, Plan("gate")) is undecided


@given(st.lists(FAULTS, min_size=1), FAULTS)
def test_a_failure_is_no_worse_than_itself_and_one_more_fault_is_worse(faults, another):
    failure = result("failed", findings=faults)
    assert is_no_worse(failure, failure)
    assert not is_no_worse(result("failed", findings=[*faults, another]), failure)


@pytest.mark.parametrize(
    ("check", "off", "is_old"), [("layout", 46, True), ("layout", 90, False), ("accuracy", 46, False)]
)
def test_a_nan_that_becomes_a_wrong_number_is_no_worse_in_unusual_use(check, off, is_old):
    def failure(off, not_finite, error):
        figures = {"elements off": off, "elements not finite": not_finite, "largest error": error, "RMS error": error}
        severity = {f"x.grad: {what}": figure for what, figure in figures.items()}
        return result("failed", findings=[Finding(check, "failed", severity=severity, measured_tensors=["x.grad"])])

    assert is_no_worse(failure(off, 0, 4.0), failure(46, 25, 2.0)) == is_old

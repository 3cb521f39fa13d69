"""Gives a run its verdict and its exit code, from its plan, its results and its gaps."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..records.case import OWN_TESTS
from ..records.coverage import Mutant
from ..records.plan import Plan
from ..records.result import BLOCKING, INCONCLUSIVE, Gap, Reason, Result, Verdict
from ..records.run import RunVerdict
from ..report.formatting import format_count, metric_label
from .commands import get_command_rules
from .gaps import GapOutcome, outcome_of, words_for
from .plan import find_missing_results, find_unmet_obligations, was_run
from .targets import find_target_gaps

EXIT_CODES: dict[RunVerdict, int] = {"pass": 0, "fail": 1, "undecided": 3}

_VERDICT_WORDS: dict[Verdict, str] = {
    "failed": "failed",
    "regressed": "regressed",
    "error": "could not be checked",
    "undecided": "stayed undecided",
    "missing": "went missing from the manifest",
    "new": "had no baseline",
}
_MAX_DRIFTS_SHOWN = 12


@dataclass(frozen=True)
class RunJudgement:
    """A run's verdict, with the reasons and the gaps behind it."""

    verdict: RunVerdict
    # The headline's clauses, the worst first.
    reasons: list[str]
    # The gaps that were given, and those that the plan and the results show.
    gaps: list[Gap]


def judge_run(plan: Plan, results: Sequence[Result], gaps: Sequence[Gap] = (), is_whole: bool = True) -> RunJudgement:
    """Decide whether a run passes, fails or is undecided, and return that with the reasons and what went unjudged.

    `gaps` are the report entries, known so far, of what went unjudged. Pass `is_whole=False` for a shard, to leave out
    those that only all of a run's cases together can show.
    """
    all_gaps = [*gaps, *find_missing_results(plan, results), *find_target_gaps(results)]
    if is_whole:
        all_gaps += [*find_unmet_obligations(plan, results), *_gaps_for_empty_run(results), *_gaps_for_drift(results)]
        all_gaps += _gaps_for_weak_inputs([result for result in results if result.op not in plan.adopted])
    all_gaps = list(dict.fromkeys(all_gaps))

    clauses: defaultdict[GapOutcome, list[str]] = defaultdict(list)
    for outcome, clause in (*_clauses_by_verdict(plan, results), *_clauses_by_cause(plan, results)):
        clauses[outcome].append(clause)
    for gap in all_gaps:
        clauses[outcome_of(gap.cause, plan)].append(gap.what)

    verdict: RunVerdict = "pass"
    if clauses[GapOutcome.FAILS]:
        verdict = "fail"
    elif clauses[GapOutcome.UNDECIDED]:
        verdict = "undecided"
    reasons = [*clauses[GapOutcome.FAILS], *clauses[GapOutcome.UNDECIDED], *clauses[GapOutcome.LISTED]]
    return RunJudgement(verdict, reasons, all_gaps)


def exit_code(command: str, verdict: RunVerdict, is_stored: bool = True) -> int:
    """Return a command's exit code for a verdict. A pass whose files could not be stored exits as undecided."""
    if get_command_rules(command).seeks_a_failure:
        return 0 if verdict == "fail" else EXIT_CODES["undecided"]
    if verdict == "pass" and not is_stored:
        return EXIT_CODES["undecided"]
    return EXIT_CODES[verdict]


def blocking_gaps_as_results(plan: Plan, gaps: Sequence[Gap]) -> list[Result]:
    """Turn the run-wide problems that keep a run from passing into one error result, so that JUnit can show them.

    `gaps` are report entries of what went unjudged, and JUnit can report nothing but test cases. The returned list is
    empty if none of them blocks the run.
    """
    blocking = [gap for gap in gaps if outcome_of(gap.cause, plan) in (GapOutcome.UNDECIDED, GapOutcome.FAILS)]
    if not blocking:
        return []
    message = "\n".join(f"{gap.what}\n{gap.detail}".strip() for gap in blocking)
    return [Result("run", "correctness", "kernelgate", {}, "", "error", message)]


def mutation_score(mutants: Sequence[Mutant]) -> float | None:
    """Return the fraction of valid, non-equivalent mutants that were killed, or None if there are none."""
    outcomes = Counter(mutant.outcome for mutant in mutants)
    judged = outcomes["killed"] + outcomes["survived"]
    return outcomes["killed"] / judged if judged else None


def find_mutation_gaps(mutants: Sequence[Mutant], min_score: float, is_filtered: bool) -> Iterator[Gap]:
    """Yield a report entry that keeps a mutation run from passing, if its score is below `min_score` or it has none.

    A run that the user narrowed down (`is_filtered`) may have no mutant, or only equivalent ones, and still pass.
    """
    score = mutation_score(mutants)
    if score is not None:
        if score < min_score:
            what = f"{score:.1%} of the mutants were killed, and --min-score asks for {min_score:.1%}"
            yield Gap(what, Reason.LOW_SCORE)
    elif not is_filtered or any(mutant.outcome == "invalid" for mutant in mutants):
        if mutants:
            why = "each is equivalent or invalid"
        else:
            why = "no passing case launches a Triton kernel of the project's"
        yield Gap(f"there is no mutant to judge: {why}", Reason.NO_SCORE)


def _clauses_by_verdict(plan: Plan, results: Sequence[Result]) -> Iterator[tuple[GapOutcome, str]]:
    """Yield headline clauses such as "2 cases failed", each with its effect on the run's verdict."""
    rules = get_command_rules(plan.command)
    counts = Counter(result.verdict for result in results)
    for verdict, words in _VERDICT_WORDS.items():
        if not counts[verdict]:
            continue
        clause = f"{format_count(counts[verdict], 'case')} {words}"
        lacks_required_case = verdict == "missing" and rules.requires_every_case
        if verdict in BLOCKING and rules.fails_with_a_case:
            yield GapOutcome.FAILS, clause
        elif verdict in BLOCKING | INCONCLUSIVE or plan.requires_baseline or lacks_required_case:
            yield GapOutcome.UNDECIDED, clause


def _clauses_by_cause(plan: Plan, results: Sequence[Result]) -> Iterator[tuple[GapOutcome, str]]:
    """Yield headline clauses such as "3 checks not measured", each with its effect on the run's verdict.

    They count, by cause, the cases, checks and tests that were skipped or that passed with a reservation.
    """
    counts: Counter[tuple[str, Reason | None]] = Counter()
    for result in results:
        if result.verdict in BLOCKING | INCONCLUSIVE:
            continue
        if result.reason or result.verdict == "skipped":
            counts["case", result.reason] += 1
        if was_run(result):
            noun = "test" if result.op == OWN_TESTS else "check"
            # A target that was skipped has a gap of its own.
            skips = [finding for finding in result.findings if finding.verdict == "skipped" and not finding.target]
            counts.update((noun, finding.reason) for finding in skips)
    for (noun, cause), count in counts.items():
        yield outcome_of(cause, plan), f"{format_count(count, noun)} {words_for(cause)}"


def _gaps_for_empty_run(results: Sequence[Result]) -> Iterator[Gap]:
    """Yield a report entry that leaves a run undecided, if it has no result or skipped every case unintentionally."""
    if not results:
        yield Gap("no case was run", Reason.NO_RESULT)
        return
    # Only a gate gives these reasons, and its plan says which operators must have been judged.
    deliberate_skips = (Reason.NOT_AFFECTED, Reason.CANNOT_RUN_HERE, Reason.ACCEPTED)
    if not any(was_run(result) or result.reason in deliberate_skips for result in results):
        yield Gap("every case was skipped", Reason.NO_RESULT)


def _gaps_for_weak_inputs(results: Sequence[Result]) -> Iterator[Gap]:
    """Yield a report entry wherever an operator's test inputs are too weak to catch a wrong kernel.

    That is each output tensor for which all zeros would pass in every case, and each operator whose outputs are always
    empty.
    """
    is_empty: defaultdict[str, list[bool]] = defaultdict(list)
    zeros_pass: defaultdict[tuple[str, str], list[bool]] = defaultdict(list)
    for result in results:
        if result.kind == "correctness" and result.verdict != "skipped":
            is_empty[result.op].append(result.reason == Reason.EMPTY)
        for finding in result.findings:
            if finding.check == "accuracy" and finding.tensor and finding.weak != "exempt":
                zeros_pass[result.op, finding.tensor].append(finding.weak == "zeros")
    for (op, tensor), cases in zeros_pass.items():
        if all(cases):
            advice = "choose inputs that lift it above its rounding noise"
            yield Gap(f"zeros would pass for {tensor} of {op} in every case; {advice}", Reason.WEAK_INPUTS)
    for op, cases in is_empty.items():
        if all(cases):
            what = f"every result of {op} is empty, so no value was checked; add a case with elements"
            yield Gap(what, Reason.WEAK_INPUTS)


def _gaps_for_drift(results: Sequence[Result]) -> Iterator[Gap]:
    """Yield a report entry that lists the passing cases which have regressed against the stored baseline.

    Such a slowdown builds up over changes of which each stayed under its threshold.
    """
    drifts = []
    for result in results:
        worse = [comparison for comparison in result.drift if comparison.verdict == "regressed"]
        if worse and result.verdict not in BLOCKING and result.reason != Reason.ACCEPTED:
            shifts = ", ".join(f"{metric_label(comparison.metric)} {comparison.ratio - 1:+.0%}" for comparison in worse)
            drifts.append(f"{result.id}: {shifts}")
    if drifts:
        detail = drifts[:_MAX_DRIFTS_SHOWN]
        if len(drifts) > _MAX_DRIFTS_SHOWN:
            detail.append(f"… and {len(drifts) - _MAX_DRIFTS_SHOWN} more")
        detail.append("`kernelgate bisect` finds where it began, and `kernelgate perf --accept` stores a new baseline.")
        what = f"{format_count(len(drifts), 'case')} drifted past the threshold from the stored baseline"
        yield Gap(what, Reason.DRIFTED, "\n".join(detail))

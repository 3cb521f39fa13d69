"""All results → the run's verdict, with its reasons."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from ..records.result import BLOCKING, INCONCLUSIVE, Reason, Result, Verdict
from ..records.run import RunVerdict

EXIT_CODES: dict[RunVerdict, int] = {"pass": 0, "fail": 1, "undecided": 3}

_WORDS: dict[Verdict, str] = {
    "failed": "failed",
    "regressed": "regressed",
    "error": "could not be checked",
    "undecided": "stayed undecided",
    "missing": "went missing from the manifest",
    "new": "had no baseline",
}


# What a pass leaves out. The headline says it.
_CAVEATS = {
    Reason.FAILS_AT_BASE: "failing at the base too",
    Reason.CANNOT_RUN_HERE: "not judged, as neither side can run here",
    Reason.STORED_BASELINE: "compared with the stored baseline, as the base could not be run",
    Reason.UNVERIFIED: "not checked against the reference",
    Reason.NO_REFERENCE: "with values not checked against a reference",
    Reason.BASE_STOOD_IN: "with values checked against the base's kernel, and not against a reference",
}
_EXCUSED_SKIPS = (
    Reason.FAILS_AT_BASE,
    Reason.CANNOT_RUN_HERE,
    Reason.ACCEPTED,
)


def conclude(
    results: Sequence[Result], also_inconclusive: Collection[Verdict] = (), is_whole: bool = True
) -> tuple[RunVerdict, list[str]]:
    """Sum results up. What can be said only of all an operator's cases is left out, unless the run `is_whole`."""
    verdicts = Counter(result.verdict for result in results)
    reasons = Counter(result.reason for result in results if result.verdict not in BLOCKING | INCONCLUSIVE)

    def counted(wanted: Collection[Verdict]) -> list[str]:
        return [
            f"{_cases(verdicts[each])} {words}" for each, words in _WORDS.items() if each in wanted and verdicts[each]
        ]

    failures = counted(BLOCKING)
    doubts = counted({*INCONCLUSIVE, *also_inconclusive})
    if is_whole:
        doubts += _never_tested(results) + _only_empty(results)
        doubts += ["no case was run"] if not results else ["every case was skipped"] if _nothing_ran(results) else []
    caveats = [f"{_cases(reasons[each])} {words}" for each, words in _CAVEATS.items() if reasons[each]]
    return "fail" if failures else "undecided" if doubts else "pass", failures + doubts + caveats


def weigh(
    concluded: tuple[RunVerdict, list[str]], failures: Sequence[str], doubts: Sequence[str], caveats: Sequence[str]
) -> tuple[RunVerdict, list[str]]:
    """Add what a run has to say besides its results."""
    verdict, reasons = concluded
    verdict = "fail" if failures else "undecided" if doubts and verdict == "pass" else verdict
    return verdict, [*failures, *reasons, *doubts, *caveats]


def _cases(count: int) -> str:
    return f"{count} {'case' if count == 1 else 'cases'}"


def _nothing_ran(results: Sequence[Result]) -> bool:
    """Whether every case that was needed is skipped, and none for a reason that excuses it."""
    needed = [result for result in results if not result.not_affected and result.verdict != "missing"]
    if not needed:
        return not any(result.not_affected for result in results)
    # Older runs have no reasons, so a known failure is told by its findings.
    fails_as_known = any(each.excuse and each.verdict == "failed" for result in needed for each in result.findings)
    return not fails_as_known and all(it.verdict == "skipped" and it.reason not in _EXCUSED_SKIPS for it in needed)


def _only_empty(results: Sequence[Result]) -> list[str]:
    checked = [result for result in results if result.kind == "correctness" and result.verdict != "skipped"]
    ops = {it.op for it in checked if it.reason == Reason.EMPTY} - {
        it.op for it in checked if it.reason != Reason.EMPTY
    }
    return [f"every result of {op} is empty, so no value was checked; add a case with elements" for op in sorted(ops)]


def _never_tested(results: Sequence[Result]) -> list[str]:
    zeros_pass: defaultdict[tuple[str, str], list[bool]] = defaultdict(list)
    for result in results:
        for finding in result.findings:
            if finding.check == "accuracy" and finding.tensor and finding.weak != "exempt":
                zeros_pass[result.op, finding.tensor].append(finding.weak == "zeros")
    return [
        f"zeros would pass for {tensor} of {op} in every case; choose inputs that lift it above its rounding noise"
        for (op, tensor), cases in zeros_pass.items()
        if all(cases)
    ]

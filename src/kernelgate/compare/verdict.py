"""All results → the run's verdict, with its reasons."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from ..records.result import BLOCKING, INCONCLUSIVE, Result, Verdict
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


def conclude(results: Sequence[Result], also_inconclusive: Collection[Verdict] = ()) -> tuple[RunVerdict, list[str]]:
    counts = Counter(result.verdict for result in results)

    def reasons(verdicts: Collection[Verdict]) -> list[str]:
        present = [verdict for verdict in _WORDS if verdict in verdicts and counts[verdict]]
        return [f"{counts[v]} {'case' if counts[v] == 1 else 'cases'} {_WORDS[v]}" for v in present]

    failures = reasons(BLOCKING)
    doubts = reasons({*INCONCLUSIVE, *also_inconclusive}) + _never_tested(results)
    fails_as_known = any(each.excuse and each.verdict == "failed" for result in results for each in result.findings)
    needed = [result for result in results if not result.not_affected and result.verdict != "missing"]
    if (
        (needed or not any(it.not_affected for it in results))
        and all(it.verdict == "skipped" for it in needed)
        and not fails_as_known
    ):
        doubts.append("every case was skipped")
    return "fail" if failures else "undecided" if doubts else "pass", failures + doubts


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

"""Lists what compiling for other GPUs has left unjudged."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..records.result import Gap, Reason, Result
from ..records.targets import CARDS
from ..shortening import first_line, join_some

_MAX_OPERATORS_NAMED = 3
# The headline's words for a target that was skipped, by the cause.
_SKIP_WORDS = {
    Reason.TARGET_REFUSED: "the project refuses {target} for {ops}",
    Reason.NOT_COMPILED: "kernelgate could not compile every launch of {ops} for {target}",
}


def get_refused_targets(result: Result) -> set[str]:
    """Return the targets that the project turned down for a case."""
    return {finding.target for finding in result.findings if finding.reason == Reason.TARGET_REFUSED}


def find_target_gaps(results: Sequence[Result]) -> Iterator[Gap]:
    """Yield a gap that says that nothing ran on the targets, and one for each that some case was not compiled for."""
    compiled_for = set()
    # By the target and the cause: each operator's reason.
    skips: defaultdict[tuple[str, Reason], dict[str, str]] = defaultdict(dict)
    for result in results:
        for finding in result.findings:
            if finding.target and finding.reason in _SKIP_WORDS:
                skips[finding.target, finding.reason].setdefault(result.op, first_line(finding.message))
            elif finding.target:
                compiled_for.add(finding.target)
    if compiled_for:
        names = ", ".join(target for target in CARDS if target in compiled_for)
        yield Gap(f"nothing ran on {names}, for which launches were only compiled", Reason.ONLY_COMPILED)
    for (target, cause), why_by_op in skips.items():
        what = _SKIP_WORDS[cause].format(target=target, ops=join_some(list(why_by_op), _MAX_OPERATORS_NAMED))
        yield Gap(what, cause, "\n".join(f"{op}: {why}" for op, why in why_by_op.items()))

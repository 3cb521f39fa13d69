"""Gives a candidate of `verify` its verdict, and its speed-up if it has earned one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean

from msgspec.structs import replace

from ..records.measurement import Measurement
from ..records.result import Peer, Reason, Result
from ..report.formatting import format_count
from .case import excuse_lack_of_memory, with_new_verdict

_PEER_WORDS = {"eager": "the eager reference", "compiled": "the compiled one"}


def judge_candidate(checked: Result, weakness: str | None, examined: Result) -> Result:
    """Return a candidate's result, which passes only if it was checked, and on a problem that is known to be sound.

    `weakness` says why the problem is weak, and is "" if it is not. If it is None, `examined` says what went wrong.
    """
    if checked.verdict == "skipped":
        return replace(checked, verdict="undecided")
    if checked.verdict != "passed":
        return excuse_lack_of_memory(checked)
    if weakness is None:
        explanation = f"whether the problem is weak is not known: {examined.message}"
        return with_new_verdict(checked, "undecided", examined.reason, explanation)
    if weakness:
        return with_new_verdict(checked, "undecided", Reason.WEAK_INPUTS, f"the problem is weak: {weakness}")
    return checked


def add_timing(checked: Result, timed: Result, peers: Mapping[str, Peer] | None) -> Result:
    """Return the result of a case that passed its checks, with what its timing has shown.

    `peers` has the reference's timings. It is None if the times are not to be compared, as in the interpreter.
    """
    if not timed.measurement:
        verdict = "failed" if timed.verdict == "failed" else "undecided"
        return excuse_lack_of_memory(replace(timed, verdict=verdict, mode=None))
    if peers is None:
        return checked
    own = _get_wall_time(timed.measurement)
    speedups = {name: _get_wall_time(peer.measurement) / own for name, peer in peers.items() if peer.measurement}
    return replace(checked, measurement=timed.measurement, mode=timed.mode, peers=dict(peers), speedups=speedups)


def describe_speedups(results: Sequence[Result]) -> Iterator[str]:
    """Yield a sentence for each candidate that has speed-ups, with their geometric mean over its timed cases."""
    by_candidate: defaultdict[str, list[dict[str, float]]] = defaultdict(list)
    for result in results:
        if result.speedups:
            by_candidate[result.op].append(result.speedups)
    for op, cases in by_candidate.items():
        names = [name for name in _PEER_WORDS if all(name in speedups for speedups in cases)]
        parts = [f"{geometric_mean(case[name] for case in cases):.2f}× {_PEER_WORDS[name]}" for name in names]
        if parts:
            over = f", over {format_count(len(cases), 'case')}" if len(cases) > 1 else ""
            yield f"The speed of {op} is {' and '.join(parts)}{over}."


def _get_wall_time(measurement: Measurement) -> float:
    """Return the time until a call's result is ready. Unlike device time, it includes work that the host does."""
    return measurement.metrics["wall_us"].typical

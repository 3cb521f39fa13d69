"""Steps, drift and flakiness in one case's history."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import median_filter

from ..records.history import CaseHistory, Moment, Quantity
from ..records.metrics import metric

# A numerical error must double before it is worth a reader's time. A metric has its own figure.
_LEAST_STEP_IN_ERROR = 1.0
_PENALTY, _LEAST_NOISE = 4.0, 0.001
_NEIGHBOURS = 10
_FEWEST_FOR_DRIFT, _LEAST_DRIFT = 12, 0.03
_RECENT_RUNS, _FEWEST_FLIPS = 30, 4


@dataclass(frozen=True)
class Step:
    # The first point at the new level.
    index: int
    ratio: float


@dataclass(frozen=True)
class Trend:
    steps: list[Step]
    # Last over first, once the steps are taken out. None if that is too small or too unsure to tell.
    drift: float | None = None


def trend(values: Sequence[float], quantity: Quantity) -> Trend:
    """Find steps and drift. A proposed step stands if it shows close up too, which a slope's does not."""
    logs = np.log(np.maximum(np.asarray(values), _floor(quantity)))
    least = math.log1p(metric(quantity).least_step or _LEAST_STEP_IN_ERROR)
    if len(logs) < 4 or np.ptp(logs) < least:
        return Trend([])
    noise = _noise(logs)
    usual = np.pad(median_filter(logs, 3)[1:-1], 1, mode="edge")
    logs = np.where(np.abs(logs - usual) > 6 * noise, usual, logs)  # a lone spike is no step
    scaled = (logs - logs.mean()) / noise
    edges = best_edges(scaled, penalty=_PENALTY * math.log(len(logs)) + 8)

    steps, levelled = [], logs.copy()
    for start, at, end in zip(edges, edges[1:], edges[2:], strict=False):
        before, after = logs[max(start, at - _NEIGHBOURS) : at], logs[at : min(end, at + _NEIGHBOURS)]
        jump = float(after.mean() - before.mean())
        if abs(jump) >= max(least, 4 * noise * math.sqrt(1 / len(before) + 1 / len(after))):
            steps.append(Step(int(at), math.exp(jump)))
            levelled[at:] -= jump
    return Trend(steps, _drift(levelled, [step.index for step in steps], noise) if quantity != "error" else None)


def best_edges(values: np.ndarray, penalty: float) -> list[int]:
    """Cut values into stretches of two or more, with the least squared error plus a penalty for each.

    `ruptures` does the same, but cannot be installed on Python 3.14.
    """
    sums, lengths = np.concatenate([[0], np.cumsum(values)]), np.arange(len(values), 0, -1.0)
    # For the values up to each place: the least cost, less their sum of squares, and where its last stretch starts.
    costs, starts = np.full(len(sums), math.inf), np.zeros(len(sums), int)
    costs[0] = 0
    for end in range(2, len(sums)):
        options = costs[: end - 1] - (sums[end] - sums[: end - 1]) ** 2 / lengths[-end:-1]
        starts[end] = start = options.argmin()
        costs[end] = options[start] + penalty
    edges = [len(values)]
    while edges[-1]:
        edges.append(int(starts[edges[-1]]))
    return edges[::-1]


def is_flaky(case: CaseHistory, moments: Sequence[Moment]) -> bool:
    """Whether a case has lately both passed and failed on one commit, or has kept changing its verdict."""
    recent = list(zip(case.outcomes.moments[-_RECENT_RUNS:], case.outcomes.values[-_RECENT_RUNS:], strict=True))
    if sum(one != other for (_, one), (_, other) in itertools.pairwise(recent)) >= _FEWEST_FLIPS:
        return True
    clean = [(moments[at], failed) for at, failed in recent if moments[at].commit and not moments[at].dirty]
    seen = {(moment.commit, tuple(moment.versions.items()), failed) for moment, failed in clean}
    return len(seen) > len({each[:2] for each in seen})


def broken_since(case: CaseHistory) -> int | None:
    """The position in its outcomes at which its present run of failures began."""
    streak = sum(1 for _ in itertools.takewhile(bool, reversed(case.outcomes.values)))
    return len(case.outcomes.values) - streak if streak else None


def _floor(quantity: Quantity) -> float:
    """Give the least value that counts, so that logarithms are finite and noise near zero is no step."""
    return 0.01 if quantity == "error" else 1e-3 if metric(quantity).unit == "µs" else 1.0


def _noise(logs: np.ndarray) -> float:
    """Estimate the noise from the differences between neighbours, which steps and slopes barely touch."""
    differences = np.abs(np.diff(logs))
    rough = np.median(differences) / 0.6745
    calm = differences[differences <= 3.5 * rough]
    return max(float(np.sqrt(np.mean(calm**2) / 2)), _LEAST_NOISE)


def _drift(logs: np.ndarray, steps: list[int], noise: float) -> float | None:
    """Fit one slope to all the stretches between steps, so that an error in a step's size cannot pass for one."""
    if len(logs) < _FEWEST_FOR_DRIFT:
        return None
    times = np.concatenate([part - part.mean() for part in np.split(np.arange(len(logs)), steps)])
    slope = float(times @ logs / (times @ times))
    is_sure = abs(slope) > 5 * noise / math.sqrt(times @ times)
    return math.exp(slope * len(logs)) if is_sure and abs(slope) * len(logs) >= _LEAST_DRIFT else None

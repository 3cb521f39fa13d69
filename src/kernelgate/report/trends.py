"""Steps and drift in one series of values."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import median_filter

from ..records.history import Quantity
from ..records.metrics import metric

# A numerical error must double before it is worth a reader's time. A metric has its own figure.
_LEAST_STEP_IN_ERROR = 1.0
_PENALTY, _LEAST_NOISE = 4.0, 0.001
_NEIGHBOURS, _NEAR_A_BEND = 10, 30
_FEWEST_FOR_DRIFT, _LEAST_DRIFT = 12, 0.03
# How much more squared error, in units of the noise, leaves another place for a step possible.
_DOUBT = 12


@dataclass(frozen=True)
class Step:
    # The first point at the new level, and the others that the noise leaves possible.
    index: int
    ratio: float
    possible: tuple[int, ...] = ()


@dataclass(frozen=True)
class Drift:
    first: int
    last: int
    ratio: float


@dataclass(frozen=True)
class Trend:
    steps: list[Step]
    drifts: list[Drift]


def trend(values: Sequence[float], quantity: Quantity) -> Trend:
    """Find steps and drift. A proposed step stands if it shows close up too, once the slopes are taken out."""
    logs = np.log(np.maximum(np.asarray(values), _floor(quantity)))
    least = math.log1p(metric(quantity).least_step or _LEAST_STEP_IN_ERROR)
    if len(logs) < 4 or np.ptp(logs) < least:
        return Trend([], [])
    noise = _noise(logs)
    usual = np.pad(median_filter(logs, 3)[1:-1], 1, mode="edge")
    logs = np.where(np.abs(logs - usual) > 6 * noise, usual, logs)  # a lone spike is no step
    scaled, penalty = (logs - logs.mean()) / noise, _PENALTY * math.log(len(logs)) + 8
    edges, slopes = best_edges(scaled, penalty), np.zeros(len(logs))
    if len(edges) > 2 and quantity != "error" and _may_slope(scaled, edges, penalty):
        edges, slopes = _best_lines(scaled, penalty)
    levelled = logs - np.cumsum(slopes) * noise

    steps = []
    for start, at, end in zip(edges, edges[1:], edges[2:], strict=False):
        before, after = levelled[max(start, at - _NEIGHBOURS) : at], levelled[at : min(end, at + _NEIGHBOURS)]
        jump = float(after.mean() - before.mean())
        first, last = max(start, at - _NEAR_A_BEND), min(end, at + _NEAR_A_BEND)
        if slopes[at - 1 : at + 1].any() and _is_a_bend(scaled[first:last], at - first, penalty):
            continue
        if abs(jump) >= max(least, 4 * noise * math.sqrt(1 / len(before) + 1 / len(after))):
            steps.append(Step(int(at), math.exp(jump), _possible(before, after, int(at), noise)))
    drifts = _sloping(slopes * noise)
    if not drifts and quantity != "error":
        for step in steps:
            logs[step.index :] -= math.log(step.ratio)
        drifts = _slow_drift(logs, [step.index for step in steps], noise)
    return Trend(steps, drifts)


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


def _may_slope(values: np.ndarray, edges: list[int], penalty: float) -> bool:
    """Whether stretches of one level may be a poor fit. Most series have one clean step, and need no slower search."""
    if len(edges) > 3:
        return True
    stretches = [it for it in np.split(values, edges[1:-1]) if len(it) > 2]
    times = [np.arange(len(it)) - (len(it) - 1) / 2 for it in stretches]
    gain = sum((at @ it) ** 2 / (at @ at) for at, it in zip(times, stretches, strict=True))
    near = values[max(edges[1] - 3, 0) : edges[1] + 3]
    is_sharp = np.abs(np.diff(near)).max() > 0.6 * abs(values[edges[1] :].mean() - values[: edges[1]].mean())
    return bool(gain > penalty / 4 or not is_sharp)


def _best_lines(values: np.ndarray, penalty: float) -> tuple[list[int], np.ndarray]:
    """Cut values as `best_edges` does, but let a long stretch slope, at a further cost. Give the slopes too."""
    places = np.arange(len(values) + 1.0)
    sums, moments = (np.concatenate([[0], np.cumsum(it)]) for it in (values, values * places[:-1]))
    costs, starts, rises = np.full(len(sums), math.inf), np.zeros(len(sums), int), np.zeros(len(sums))
    costs[0] = 0
    for end in range(2, len(sums)):
        lengths, totals = end - places[: end - 1], sums[end] - sums[: end - 1]
        leaning = moments[end] - moments[: end - 1] - totals * (places[: end - 1] + end - 1) / 2
        slopes = leaning / (lengths * (lengths**2 - 1) / 12)
        gains = np.where(lengths >= _FEWEST_FOR_DRIFT, np.maximum(slopes * leaning - penalty / 2, 0), 0)
        options = costs[: end - 1] - totals**2 / lengths - gains
        starts[end] = start = options.argmin()
        costs[end], rises[end] = options[start] + penalty, slopes[start] if gains[start] else 0
    edges, by_point = [len(values)], np.zeros(len(values))
    while end := edges[-1]:
        edges.append(int(starts[end]))
        by_point[starts[end] : end] = rises[end]
    return edges[::-1], by_point


def _is_a_bend(values: np.ndarray, at: int, penalty: float) -> bool:
    """Whether two lines that meet fit nearly as well as two that break off at this place."""
    places = np.arange(len(values), dtype=float)

    def error(*further: np.ndarray) -> float:
        columns = np.stack([np.ones_like(places), places, *further], axis=1)
        return float(np.square(values - columns @ np.linalg.lstsq(columns, values, rcond=None)[0]).sum())

    bent = min(error(np.maximum(places - knee, 0)) for knee in places)
    return bent - error(places >= at, np.maximum(places - at, 0)) < penalty / 2


def _sloping(slopes: np.ndarray) -> list[Drift]:
    """Join neighbouring points that slope the same way."""
    drifts, first = [], 0
    for _, points in itertools.groupby(slopes, np.sign):
        rises = list(points)
        if abs(total := float(sum(rises))) >= _LEAST_DRIFT:
            drifts.append(Drift(first, first + len(rises) - 1, math.exp(total)))
        first += len(rises)
    return drifts


def _possible(before: np.ndarray, after: np.ndarray, at: int, noise: float) -> tuple[int, ...]:
    """List the places near a step that would fit nearly as well."""
    near, low, high = np.concatenate([before, after]), before.mean(), after.mean()
    costs = np.cumsum((near - low) ** 2 - (near - high) ** 2)[:-1] / noise**2
    return tuple(at - len(before) + 1 + int(it) for it in np.flatnonzero(costs <= costs[len(before) - 1] + _DOUBT))


def _floor(quantity: Quantity) -> float:
    """Give the least value that counts, so that logarithms are finite and noise near zero is no step."""
    return 0.01 if quantity == "error" else 1e-3 if metric(quantity).unit == "µs" else 1.0


def _noise(logs: np.ndarray) -> float:
    """Estimate the noise from the differences between neighbours, which steps and slopes barely touch."""
    differences = np.abs(np.diff(logs))
    rough = np.median(differences) / 0.6745
    calm = differences[differences <= 3.5 * rough]
    return max(float(np.sqrt(np.mean(calm**2) / 2)), _LEAST_NOISE)


def _slow_drift(logs: np.ndarray, steps: list[int], noise: float) -> list[Drift]:
    """Fit one slope to all the stretches between steps, so that an error in a step's size cannot pass for one."""
    if len(logs) < _FEWEST_FOR_DRIFT:
        return []
    times = np.concatenate([part - part.mean() for part in np.split(np.arange(len(logs)), steps)])
    slope = float(times @ logs / (times @ times))
    is_sure = abs(slope) > 5 * noise / math.sqrt(times @ times)
    is_large = abs(slope) * len(logs) >= _LEAST_DRIFT
    return [Drift(0, len(logs) - 1, math.exp(slope * len(logs)))] if is_sure and is_large else []

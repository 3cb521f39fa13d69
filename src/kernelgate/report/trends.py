"""Find sudden steps and gradual drift in one series of values.

The work is done on logarithms, so that a change counts by its ratio. The series is cut into segments by least squares,
with a penalty for each segment. An edge between two segments is then a candidate for a step.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import median_filter

from ..records.history import Quantity
from ..records.metrics import metric

# A numerical error must double before it is worth a reader's time. A metric has its own figure.
_MIN_STEP_IN_ERROR = 1.0
_MIN_NOISE = 0.001
# A segment's penalty grows by this much with the logarithm of the series' length.
_PENALTY_FACTOR = 4.0
# How many points on either side of an edge are used to measure its step, and to tell a step from a bend.
_STEP_WINDOW = 10
_BEND_WINDOW = 30
# One run's rise stands out if it is this many times the median change from run to run.
_OUTSTANDING_FACTOR = 4
_MIN_DRIFT_POINTS = 12
_MIN_DRIFT = 0.03
# Another place for a step is plausible if it adds at most this much squared error, in units of the noise's variance.
_PLAUSIBLE_EXTRA_ERROR = 12


@dataclass(frozen=True)
class LevelStep:
    """A sudden change of a series from one level to another, by the factor `ratio`."""

    # The first point at the new level.
    index: int
    ratio: float
    # The other points that noise leaves possible for `index`.
    plausible_indices: tuple[int, ...] = ()


@dataclass(frozen=True)
class Drift:
    """A gradual change of a series between two indices, by the factor `ratio` in all."""

    first: int
    last: int
    ratio: float


@dataclass(frozen=True)
class Trend:
    """The steps and drifts of one series."""

    steps: list[LevelStep]
    drifts: list[Drift]


def find_trend(values: Sequence[float], quantity: Quantity) -> Trend:
    """Find the sudden steps and the gradual drifts in one quantity's values over time. Lone spikes are ignored."""
    logs = np.log(np.maximum(np.asarray(values), _smallest_meaningful_value(quantity)))
    min_jump = math.log1p(metric(quantity).least_step or _MIN_STEP_IN_ERROR)
    if len(logs) < 4 or np.ptp(logs) < min_jump:
        return Trend([], [])
    noise = _estimate_noise(logs)
    logs = _remove_spikes(logs, noise)
    can_drift = quantity != "error"

    standardised = (logs - logs.mean()) / noise
    penalty = _PENALTY_FACTOR * math.log(len(logs)) + 8
    edges = fit_constant_segments(standardised, penalty)
    slopes = np.zeros(len(logs))
    if can_drift and len(edges) > 2 and _needs_sloped_fit(standardised, edges, penalty):
        edges, slopes = _fit_sloped_segments(standardised, penalty)

    # An edge is a step only if it shows close up too, once the slopes are taken out.
    detrended = logs - np.cumsum(slopes) * noise
    steps = []
    for start, edge, end in zip(edges, edges[1:], edges[2:], strict=False):
        if slopes[edge - 1 : edge + 1].any() and _is_bend(standardised[start:end], edge - start, penalty):
            continue
        before = detrended[max(start, edge - _STEP_WINDOW) : edge]
        after = detrended[edge : min(end, edge + _STEP_WINDOW)]
        jump = float(after.mean() - before.mean())
        if abs(jump) >= max(min_jump, 4 * noise * math.sqrt(1 / len(before) + 1 / len(after))):
            steps.append(LevelStep(edge, math.exp(jump), _plausible_step_indices(before, after, edge, noise)))

    drifts = _drifts_from_slopes(slopes * noise)
    if can_drift and not drifts:
        drifts = _find_slow_drift(logs, steps, noise)
    return Trend(steps, drifts)


def stands_out(values: Sequence[float], index: int) -> bool:
    """Return whether the rise to the value at `index` is far larger than the usual change between the runs before."""
    changes = np.abs(np.diff(values[max(index - _BEND_WINDOW, 0) : index]))
    return not len(changes) or bool(values[index] - values[index - 1] > _OUTSTANDING_FACTOR * np.median(changes))


def _smallest_meaningful_value(quantity: Quantity) -> float:
    """Return the floor to which a metric's values are clamped before their history is searched for changes.

    It keeps logarithms finite, and keeps noise near 0 from looking like a sudden change.
    """
    if quantity == "error":
        return 0.01
    return 1e-3 if metric(quantity).unit == "µs" else 1.0


def _estimate_noise(logs: np.ndarray) -> float:
    """Estimate a series' noise, as a standard deviation.

    It is taken from the differences between neighbours, which steps and slopes barely touch.
    """
    differences = np.abs(np.diff(logs))
    robust_deviation = np.median(differences) / 0.6745
    inliers = differences[differences <= 3.5 * robust_deviation]
    return max(float(np.sqrt(np.mean(inliers**2) / 2)), _MIN_NOISE)


def _remove_spikes(logs: np.ndarray, noise: float) -> np.ndarray:
    """Return a copy of a series in which each lone outlier is replaced by the median of it and its two neighbours."""
    medians = np.pad(median_filter(logs, 3)[1:-1], 1, mode="edge")
    return np.where(np.abs(logs - medians) > 6 * noise, medians, logs)


def fit_constant_segments(values: np.ndarray, penalty: float) -> list[int]:
    """Cut values into constant segments of two or more points, and return the edges, from 0 to `len(values)`.

    The cut has the least squared error plus `penalty` for each segment. `ruptures` does the same, but cannot be
    installed on Python 3.14.
    """
    sums = np.concatenate([[0], np.cumsum(values)])
    lengths = np.arange(len(values), 0, -1.0)
    # For the values up to each index: the least cost, less their sum of squares, and where its last segment starts.
    costs = np.full(len(sums), math.inf)
    starts = np.zeros(len(sums), int)
    costs[0] = 0
    for end in range(2, len(sums)):
        cost_by_start = costs[: end - 1] - (sums[end] - sums[: end - 1]) ** 2 / lengths[-end:-1]
        starts[end] = start = cost_by_start.argmin()
        costs[end] = cost_by_start[start] + penalty
    return _backtrack_edges(starts)


def _backtrack_edges(starts: np.ndarray) -> list[int]:
    """Return a segmentation's edges in rising order, given the start of the segment that ends at each index."""
    edges = [len(starts) - 1]
    while edges[-1]:
        edges.append(int(starts[edges[-1]]))
    return edges[::-1]


def _needs_sloped_fit(values: np.ndarray, edges: list[int], penalty: float) -> bool:
    """Return whether constant segments may fit the values poorly, so that the slower search with slopes is worth it.

    Most series have one sharp step between two flat segments, and do not need it.
    """
    if len(edges) > 3:
        return True
    edge = edges[1]
    error_saved_by_slopes = 0.0
    for segment in (values[:edge], values[edge:]):
        if len(segment) > 2:
            times = np.arange(len(segment)) - (len(segment) - 1) / 2
            error_saved_by_slopes += (times @ segment) ** 2 / (times @ times)
    largest_jump = np.abs(np.diff(values[max(edge - 3, 0) : edge + 3])).max()
    is_sharp = largest_jump > 0.6 * abs(values[edge:].mean() - values[:edge].mean())
    return bool(error_saved_by_slopes > penalty / 4 or not is_sharp)


def _fit_sloped_segments(values: np.ndarray, penalty: float) -> tuple[list[int], np.ndarray]:
    """Cut values into segments that are constant or straight lines. Return the edges, and the slope at each point.

    It works as `fit_constant_segments` does. Only a long segment may slope, which costs it another half `penalty`.
    """
    indices = np.arange(len(values) + 1.0)
    sums = np.concatenate([[0], np.cumsum(values)])
    weighted_sums = np.concatenate([[0], np.cumsum(values * indices[:-1])])
    # For the values up to each index: the least cost, and the start and the slope of its last segment.
    costs = np.full(len(sums), math.inf)
    starts = np.zeros(len(sums), int)
    last_slopes = np.zeros(len(sums))
    costs[0] = 0
    for end in range(2, len(sums)):
        lengths = end - indices[: end - 1]
        totals = sums[end] - sums[: end - 1]
        covariations = weighted_sums[end] - weighted_sums[: end - 1] - totals * (indices[: end - 1] + end - 1) / 2
        slopes = covariations / (lengths * (lengths**2 - 1) / 12)
        gains = np.where(lengths >= _MIN_DRIFT_POINTS, np.maximum(slopes * covariations - penalty / 2, 0), 0)
        cost_by_start = costs[: end - 1] - totals**2 / lengths - gains
        starts[end] = start = cost_by_start.argmin()
        costs[end] = cost_by_start[start] + penalty
        last_slopes[end] = slopes[start] if gains[start] else 0

    edges = _backtrack_edges(starts)
    return edges, np.repeat(last_slopes[edges[1:]], np.diff(edges))


def _is_bend(values: np.ndarray, edge: int, penalty: float) -> bool:
    """Return whether the values around the index `edge` only change their slope, and do not jump.

    That is so if two lines that meet fit nearly as well as two that break off at the edge.
    """
    first = max(edge - _BEND_WINDOW, 0)
    window = values[first : edge + _BEND_WINDOW]
    edge -= first
    indices = np.arange(len(window), dtype=float)

    def squared_error(*regressors: np.ndarray) -> float:
        """Return the squared error of the least-squares fit of the window by a straight line and these regressors."""
        columns = np.stack([np.ones_like(indices), indices, *regressors], axis=1)
        return float(np.square(window - columns @ np.linalg.lstsq(columns, window, rcond=None)[0]).sum())

    error_with_bend = min(squared_error(np.maximum(indices - knee, 0)) for knee in indices)
    error_with_jump = squared_error(indices >= edge, np.maximum(indices - edge, 0))
    return error_with_bend - error_with_jump < penalty / 2


def _plausible_step_indices(before: np.ndarray, after: np.ndarray, edge: int, noise: float) -> tuple[int, ...]:
    """Return the indices at which a series' jump in level could also lie, given its `noise` as a standard deviation.

    `edge` is the best-fitting index, and `before` and `after` are the values on either side of it.
    """
    window = np.concatenate([before, after])
    errors = np.cumsum((window - before.mean()) ** 2 - (window - after.mean()) ** 2)[:-1] / noise**2
    offsets = np.flatnonzero(errors <= errors[len(before) - 1] + _PLAUSIBLE_EXTRA_ERROR)
    return tuple(edge - len(before) + 1 + int(offset) for offset in offsets)


def _drifts_from_slopes(slopes: np.ndarray) -> list[Drift]:
    """Return a series' gradual changes as (first index, last index, overall ratio), given its log slope at each point.

    Each is a stretch of points that slope the same way, and that add up to about 3% or more.
    """
    drifts = []
    first = 0
    for _, group in itertools.groupby(slopes, np.sign):
        same_way = list(group)
        total = float(sum(same_way))
        if abs(total) >= _MIN_DRIFT:
            drifts.append(Drift(first, first + len(same_way) - 1, math.exp(total)))
        first += len(same_way)
    return drifts


def _find_slow_drift(logs: np.ndarray, steps: list[LevelStep], noise: float) -> list[Drift]:
    """Return a list with one gradual change over a whole series if it has a clear and large slope, or else [].

    `logs` are the logarithms of the values, `noise` is their standard deviation, and `steps` are the known sudden
    changes, which are taken out first. One slope is fitted within all the segments between steps, so that an error in a
    step's size cannot pass for one.
    """
    if len(logs) < _MIN_DRIFT_POINTS:
        return []
    without_steps = logs.copy()
    for step in steps:
        without_steps[step.index :] -= math.log(step.ratio)
    segments = np.split(np.arange(len(logs)), [step.index for step in steps])
    times = np.concatenate([segment - segment.mean() for segment in segments])
    slope = float(times @ without_steps / (times @ times))
    is_significant = abs(slope) > 5 * noise / math.sqrt(times @ times)
    is_large = abs(slope) * len(logs) >= _MIN_DRIFT
    if is_significant and is_large:
        return [Drift(0, len(logs) - 1, math.exp(slope * len(logs)))]
    return []

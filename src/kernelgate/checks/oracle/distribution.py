"""Tests whether two sets of random draws come from one distribution. docs/checks.md gives the rule."""

from dataclasses import dataclass

import torch

# The greatest chance that one test fails two sets from the same distribution.
FALSE_ALARM_RATE = 1e-8


@dataclass(frozen=True)
class CdfDistance:
    """The Kolmogorov-Smirnov distance between two cumulative distributions, and the largest one that passes."""

    size: float
    limit: float
    # The element that was tested, or else the name of a statistic of a whole draw.
    where: int | str


def find_worst_distance(
    actual: torch.Tensor, expected: torch.Tensor, model: torch.Tensor, slack: torch.Tensor, rate: float
) -> CdfDistance:
    """Run Kolmogorov-Smirnov tests on two sets of draws, and return the distance that is largest for its limit.

    Each draw is a row, and the sets are equally large. Each element is tested, and so are some statistics of a whole
    draw, which pool the elements and need not take them for independent. `model` is a third set, like `expected`, that
    those statistics are worked out from. Values within `slack` of each other count as equal. `rate` is the chance of
    a false alarm in all these tests together.
    """
    count, elements = actual.shape
    sizes = _ks_distances(actual, expected, slack)
    distances = [CdfDistance(float(sizes.max()), _critical_distance(count, rate / 2 / elements), int(sizes.argmax()))]
    actual_statistics = _pooled_statistics(actual, model, slack)
    expected_statistics = _pooled_statistics(expected, model, slack)
    for name, statistic in actual_statistics.items():
        size = _ks_distances(statistic[:, None], expected_statistics[name][:, None], statistic.new_full((1,), 1e-9))
        distances.append(CdfDistance(float(size), _critical_distance(count, rate / 2 / len(actual_statistics)), name))
    return max(distances, key=lambda distance: distance.size / distance.limit)


def _pooled_statistics(draws: torch.Tensor, model: torch.Tensor, slack: torch.Tensor) -> dict[str, torch.Tensor]:
    """Sum up each draw in five numbers, from its values' ranks among `model`. The keys are worded for a message."""
    below, up_to = (count / len(model) for count in _count_ranks(draws, model, slack))
    rank = (below + up_to) / 2 - 0.5
    return {
        "how large its values are": rank.mean(1),
        "how far its values are spread": rank.abs().mean(1),
        "how likely its values are": (up_to - below + 0.5 / len(model)).log().mean(1),
        "how many of its values the reference never draws": (up_to == below).double().mean(1),
        "how alike its neighbouring values are": (rank * rank.roll(1, 1)).mean(1),
    }


def _count_ranks(draws: torch.Tensor, among: torch.Tensor, slack: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Count, for each value of `draws`, the values in its column of `among` that are below it, and not above it."""
    ordered = among.T.sort().values.contiguous()
    below = torch.searchsorted(ordered, (draws - slack).T.contiguous())
    up_to = torch.searchsorted(ordered, (draws + slack).T.contiguous(), right=True)
    return below.T.double(), up_to.T.double()


def _ks_distances(one: torch.Tensor, other: torch.Tensor, slack: torch.Tensor) -> torch.Tensor:
    """Return the two-sample Kolmogorov-Smirnov statistic of each column. Values within `slack` count as equal."""

    def largest_lead(ahead: torch.Tensor, behind: torch.Tensor) -> torch.Tensor:
        """Return the most draws by which one cumulative distribution is above the other, for each column."""
        return (_count_ranks(ahead, ahead, 0 * slack)[1] - _count_ranks(ahead, behind, slack)[1]).amax(0)

    return torch.maximum(largest_lead(one, other), largest_lead(other, one)).clamp(min=0) / len(one)


def _critical_distance(count: int, rate: float) -> float:
    """Return the largest Kolmogorov-Smirnov distance that passes, for two sets of `count` and a false-alarm `rate`.

    A distance of k / n has a chance of at most 2 C(2n, n + k) / C(2n, n), with or without ties.
    """
    chance, steps = 2.0, 0
    while chance > rate:
        steps += 1
        chance *= (count - steps + 1) / (count + steps)
    return (steps - 0.5) / count

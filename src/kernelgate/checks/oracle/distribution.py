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
    """Test whether the random samples `actual` and `expected` share a distribution, and return the worst distance.

    That is the Kolmogorov-Smirnov distance that is largest for its limit, with that limit and where it was found. Each
    sample is a row, and the sets are equally large. Each column is tested, and so are some statistics of a whole row,
    which pool the elements and need not take them for independent. `model` is a third set, like `expected`, that those
    statistics are worked out from. Values within `slack` of each other count as equal. `rate` is the chance of a false
    alarm in all these tests together.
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
    """Return five summary statistics of each random sample (a row of `draws`), keyed by a description for messages.

    They measure such things as size, spread and the likeness of neighbours. All come from each value's rank among the
    reference's samples `model`, where values within `slack` count as equal.
    """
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
    """Return two counts for each value of `draws`: the values in its column of `among` that are <, and that are <=, it.

    Values within `slack` of each other count as equal.
    """
    ordered = among.T.sort().values.contiguous()
    below = torch.searchsorted(ordered, (draws - slack).T.contiguous())
    up_to = torch.searchsorted(ordered, (draws + slack).T.contiguous(), right=True)
    return below.T.double(), up_to.T.double()


def _ks_distances(one: torch.Tensor, other: torch.Tensor, slack: torch.Tensor) -> torch.Tensor:
    """Return the two-sample Kolmogorov-Smirnov statistic of each column. Values within `slack` count as equal."""

    def largest_lead(ahead: torch.Tensor, behind: torch.Tensor) -> torch.Tensor:
        """Return, per column, the most by which the empirical CDF of `ahead` exceeds that of `behind`, in samples."""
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

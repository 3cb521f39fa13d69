"""Tests whether two sets of random draws come from one distribution. docs/checks.md gives the rule."""

from dataclasses import dataclass

import torch

# The most that the chance can be of one test failing two sets that do.
FALSE_ALARM_RATE = 1e-8


@dataclass(frozen=True)
class Gap:
    """The widest gap between two cumulative distributions, in proportion to its limit."""

    size: float
    limit: float
    # The element that has it, or else the name of a figure of the whole draw.
    where: int | str


def widest_gap(
    actual: torch.Tensor, expected: torch.Tensor, model: torch.Tensor, slack: torch.Tensor, rate: float
) -> Gap:
    """Compare two equal numbers of draws, each a row, by Kolmogorov and Smirnov's test.

    Each element is tested, and so are some figures of a whole draw, which pool the elements and need not take them
    for independent. `model` is a third set, like `expected`, that those figures are worked out from. Values within
    `slack` of each other count as equal.
    """
    count, elements = actual.shape
    sizes = _gaps(actual, expected, slack)
    gaps = [Gap(float(sizes.max()), _limit(count, rate / 2 / elements), int(sizes.argmax()))]
    figures, usual = _figures(actual, model, slack), _figures(expected, model, slack)
    for name, figure in figures.items():
        size = _gaps(figure[:, None], usual[name][:, None], figure.new_full((1,), 1e-9))
        gaps.append(Gap(float(size), _limit(count, rate / 2 / len(figures)), name))
    return max(gaps, key=lambda gap: gap.size / gap.limit)


def _figures(draws: torch.Tensor, model: torch.Tensor, slack: torch.Tensor) -> dict[str, torch.Tensor]:
    below, up_to = (count / len(model) for count in _ranks(draws, model, slack))
    rank = (below + up_to) / 2 - 0.5
    return {
        "how large its values are": rank.mean(1),
        "how far its values are spread": rank.abs().mean(1),
        "how likely its values are": (up_to - below + 0.5 / len(model)).log().mean(1),
        "how many of its values the reference never draws": (up_to == below).double().mean(1),
        "how alike its neighbouring values are": (rank * rank.roll(1, 1)).mean(1),
    }


def _ranks(draws: torch.Tensor, among: torch.Tensor, slack: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Count, for each value, the same element's other draws that are below it, and those that are not above it."""
    ordered = among.T.sort().values.contiguous()
    below = torch.searchsorted(ordered, (draws - slack).T.contiguous())
    up_to = torch.searchsorted(ordered, (draws + slack).T.contiguous(), right=True)
    return below.T.double(), up_to.T.double()


def _gaps(one: torch.Tensor, other: torch.Tensor, slack: torch.Tensor) -> torch.Tensor:
    def lead(ahead: torch.Tensor, behind: torch.Tensor) -> torch.Tensor:
        return (_ranks(ahead, ahead, 0 * slack)[1] - _ranks(ahead, behind, slack)[1]).amax(0)

    return torch.maximum(lead(one, other), lead(other, one)).clamp(min=0) / len(one)


def _limit(count: int, rate: float) -> float:
    """Give the widest gap that passes. One of k / n has a chance of at most 2 C(2n, n + k) / C(2n, n), ties or not."""
    chance, gap = 2.0, 0
    while chance > rate:
        gap += 1
        chance *= (count - gap + 1) / (count + gap)
    return (gap - 0.5) / count

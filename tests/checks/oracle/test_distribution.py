"""The test by which samplers are judged."""

import pytest
import torch
from scipy.stats import ks_2samp

from kernelgate.checks.oracle.distribution import find_worst_distance

KINDS = {
    "normal": lambda generator: torch.randn(64, 8, generator=generator),
    "tokens": lambda generator: torch.randint(5, (64, 8), generator=generator),
    "dependent": lambda generator: torch.rand(64, 1, generator=generator) + torch.arange(8),
}


def gap(actual, expected, model, rate):
    return find_worst_distance(actual.double(), expected.double(), model.double(), torch.zeros(actual.shape[1]), rate)


@pytest.mark.parametrize("kind", KINDS)
def test_false_alarms_stay_under_the_rate_that_is_asked_for(kind):
    generator = torch.Generator().manual_seed(0)
    gaps = [gap(*(KINDS[kind](generator) for _ in range(3)), rate=0.1) for _ in range(400)]
    assert sum(each.size > each.limit for each in gaps) <= 0.1 * len(gaps)


@pytest.mark.parametrize("shift", [0.3, 0.6, 0.7, 0.8, 0.9, 1.2])
def test_one_element_is_judged_as_scipy_judges_it(shift):
    values = torch.special.ndtri(torch.linspace(0.01, 0.99, 100, dtype=torch.float64))[:, None]
    # A model that is far away gives every draw the same figures, which leaves the element's own test.
    found, theirs = gap(values + shift, values, values + 99, rate=2e-3), ks_2samp(values[:, 0] + shift, values[:, 0])
    assert found.size == pytest.approx(theirs.statistic)
    assert (found.size > found.limit) == (theirs.pvalue <= 1e-3)


def test_values_within_the_slack_are_equal():
    values = torch.tensor([[0.0], [4 / 3]], dtype=torch.float64).repeat(64, 1)
    sizes = [
        find_worst_distance(values * 1.001, values, values, torch.tensor([slack]), 1e-8).size for slack in (0.01, 0.0)
    ]
    assert sizes == [0, 0.5]

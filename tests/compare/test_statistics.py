"""Summaries of samples, and the verdicts that comparing them gives."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.compare.confirmation import combine_rounds, needs_another_round
from kernelgate.compare.paired import FEWEST_TURNS, MOST_TURNS, judge_ratios
from kernelgate.compare.stored import compare_to_stored
from kernelgate.records.baseline import Entry, Source
from kernelgate.records.measurement import Measurement, Summary
from kernelgate.records.metrics import Threshold
from kernelgate.records.result import Comparison
from kernelgate.records.run import Environment

GPU = Environment("cuda", "H100", "cupti", card="one")
MIB = 1 << 20


@given(st.lists(st.floats(0, 1e9), min_size=1, max_size=60), st.randoms())
def test_a_summary_is_ordered_and_ignores_the_order_of_samples(samples, rng):
    summary = Summary.of(samples)
    assert round(min(samples), 3) <= summary.p20 <= summary.p50 <= summary.p80 <= round(max(samples), 3)
    assert Summary.of(rng.sample(samples, len(samples))) == summary


def test_percentiles_and_the_typical_value_withstand_outliers():
    assert Summary.of([*range(10), 1e9]) == Summary(2, 5, 8, 5)


@pytest.mark.parametrize(
    ("metric", "before", "after", "card", "control", "verdict"),
    [
        ("device_us", 100, 102.9, "one", 1, "unchanged"),
        ("device_us", 100, 103.1, "one", 1, "regressed"),
        ("device_us", 100, 96, "one", 1, "improved"),
        ("device_us", 100, 109, "another", 1, "unchanged"),
        ("device_us", 100, 111, "another", 1, "regressed"),
        ("device_us", 100, 110, "one", 1.09, "undecided"),
        ("device_us", 100, 130, "one", 1.09, "regressed"),
        ("wall_us", 100, 290, "one", 1, "unchanged"),
        ("wall_us", 100, 310, "one", 1, "regressed"),
        ("wall_us", 5, 20, "one", 1, "unchanged"),
        ("peak_bytes", 1024, 2048, "one", 1, "unchanged"),
        ("peak_bytes", 100 * MIB, 100.9 * MIB, "one", 1, "unchanged"),
        ("peak_bytes", 100 * MIB, 102 * MIB, "one", 1, "regressed"),
        ("peak_bytes", 0, MIB, "one", 1, "regressed"),
        ("syncs", 0, 1, "one", 1, "regressed"),
        ("syncs", 50, 51, "one", 1, "regressed"),
    ],
)
def test_thresholds_against_a_stored_baseline(metric, before, after, card, control, verdict):
    stored = Measurement({metric: Summary.exactly(before)}, control={"device_us": 20})
    measured = Measurement({metric: Summary.exactly(after)}, control={"device_us": 20 * control})
    [comparison] = compare_to_stored(Entry("a", Source(None, "", card, {}), stored), measured, GPU, {})
    assert comparison.verdict == verdict


def gate(true_ratio, noise, rng, cases=100):
    ratios = []
    while len(ratios) < MOST_TURNS:
        ratios.append(true_ratio * math.exp(rng.gauss(0, noise)))
        if len(ratios) >= FEWEST_TURNS and (verdict := judge_ratios(ratios, Threshold(0.03), cases)[0]) != "undecided":
            return verdict
    return "undecided"


@pytest.mark.parametrize(
    ("true_ratio", "noise", "verdict", "at_least"),
    [
        (1.0, 0.01, "unchanged", 995),
        (1.05, 0.005, "regressed", 995),
        (1.1, 0.02, "regressed", 995),
        (0.9, 0.01, "improved", 700),
    ],
)
def test_turns_reach_the_true_verdict(true_ratio, noise, verdict, at_least):
    rng = random.Random(0)
    assert sum(gate(true_ratio, noise, rng) == verdict for _ in range(1000)) >= at_least


@pytest.mark.parametrize(("true_ratio", "verdict"), [(1.0295, "unchanged"), (1.0305, "regressed")])
def test_a_narrow_interval_across_the_threshold_is_decided_by_its_estimate(true_ratio, verdict):
    ratios = [true_ratio * (1 + 0.003 * (-1) ** turn) for turn in range(MOST_TURNS)]
    assert judge_ratios(ratios[:-2], Threshold(0.03), 100)[0] == "undecided"
    assert judge_ratios(ratios, Threshold(0.03), 100)[0] == verdict


@pytest.mark.parametrize(("true_ratio", "noise"), [(1.0, 0.2), (1.029, 0.02)])
def test_noise_gives_doubt_and_not_an_alarm(true_ratio, noise):
    rng, figures = random.Random(1), (Summary.exactly(100), Summary.exactly(100 * true_ratio))

    def confirmed():
        rounds = []
        while not rounds or needs_another_round(rounds, GPU):
            rounds.append([Comparison("device_us", *figures, gate(true_ratio, noise, rng), 0.03, (1, 1.1))])
        return combine_rounds(rounds)[0].verdict

    assert "regressed" not in [confirmed() for _ in range(500)]
    assert [gate(true_ratio, noise, rng) for _ in range(500)].count("undecided") > 350


@pytest.mark.parametrize(
    ("metric", "seen", "verdict", "goes_on"),
    [
        ("device_us", ["unchanged"], "unchanged", False),
        ("device_us", ["regressed"], "regressed", True),
        ("device_us", ["regressed", "regressed"], "regressed", False),
        ("device_us", ["regressed", "unchanged"], "unchanged", False),
        ("device_us", ["undecided", "undecided"], "undecided", False),
        ("wall_us", ["regressed"] * 4, "regressed", True),
        ("wall_us", ["regressed"] * 5, "regressed", False),
        ("wall_us", ["regressed", "improved"], "unchanged", False),
    ],
)
def test_a_shift_must_be_seen_in_every_fresh_process(metric, seen, verdict, goes_on):
    rounds = [[Comparison(metric, Summary.exactly(1), Summary.exactly(2), each, 0.03)] for each in seen]
    assert (combine_rounds(rounds)[0].verdict, needs_another_round(rounds, GPU)) == (verdict, goes_on)

"""The gate's statistics on recorded samples, and its handling of a disturbed GPU."""

import json
import random

import pytest
from support.paths import RECORDED

from kernelgate.compare.confirmation import combine_rounds, needs_another_round
from kernelgate.compare.disturbance import find_disturbance
from kernelgate.compare.paired import compare_turns
from kernelgate.compare.power import smallest_detectable_slowdown
from kernelgate.gate.turns import take_turns
from kernelgate.records.case import Callee, Case, Operator
from kernelgate.records.measurement import Conditions, Measurement, Summary
from kernelgate.records.metrics import Threshold
from kernelgate.records.requests import Reply, TimingDetails
from kernelgate.records.result import Comparison, Result
from kernelgate.records.run import Environment

# For each case, 32 device times from each of two runs of the same code on one H100, minutes apart.
SAMPLES_US = json.loads((RECORDED / "h100_device_us.json").read_text())
GPU = Environment("cuda", "H100", "cupti")
CASE = Case("a/forward", "perf", Operator("a", Callee("k:f"), "r:f", "i:f"), {})


@pytest.fixture(autouse=True)
def seeded_order_of_turns():
    random.seed(0)


def quiet(pid):
    return Conditions(pid, 1980, "", [1, 2], [1, 2])


def gate(draw, conditions_of=quiet):
    """`draw(is_base)` gives the samples of one turn."""

    def side(is_base):
        result = Result.of(CASE, "H100", "new", measurement=Measurement({"device_us": Summary.of(draw(is_base))}))
        return Reply(result, GPU, TimingDetails(conditions_of(1 if is_base else 2)))

    return take_turns(lambda: side(True), lambda: side(False), CASE, len(SAMPLES_US))


def replay(samples, slower, rng):
    [comparison] = gate(
        lambda is_base: [it * (1 if is_base else slower) for it in rng.choices(samples[not is_base], k=16)]
    ).comparisons
    return comparison.verdict


def test_recorded_identical_code_is_suspected_only_where_its_two_processes_differ_by_the_threshold():
    rng = random.Random(0)
    suspected = {
        name for name, samples in SAMPLES_US.items() for _ in range(10) if replay(samples, 1, rng) == "regressed"
    }
    apart = {
        name for name, (one, other) in SAMPLES_US.items() if Summary.of(other).typical > 1.03 * Summary.of(one).typical
    }
    assert suspected <= apart
    assert len(apart) == 2


@pytest.mark.parametrize(
    ("seen", "verdict"),
    [
        (["regressed", "undecided", "undecided"], "undecided"),
        (["undecided", "regressed", "regressed"], "regressed"),
        (["regressed", "unchanged"], "unchanged"),
    ],
)
def test_a_regression_blocks_only_when_it_is_seen_twice(seen, verdict):
    rounds = [
        [Comparison("device_us", Summary.exactly(100), Summary.exactly(104), it, 0.03, (1.02, 1.06))] for it in seen
    ]
    assert [needs_another_round(rounds[:count], GPU) for count in (len(seen) - 1, len(seen))] == [True, False]
    assert combine_rounds(rounds)[0].verdict == verdict


def test_recorded_code_made_ten_percent_slower_is_red():
    rng = random.Random(0)
    assert {replay(samples, 1.1, rng) for samples in SAMPLES_US.values() if min(samples[0]) > 10} == {"regressed"}


def test_a_throttled_turn_is_discarded_and_repeated():
    calls = []

    def draw(is_base):
        calls.append(is_base)
        return [150 if len(calls) <= 2 and not is_base else 100]

    turns = gate(draw, lambda pid: Conditions(pid, 1980, "heat" if len(calls) <= 2 else "", [1, 2], []))
    assert (turns.discarded, turns.comparisons[0].verdict) == (["the GPU was throttled by heat"], "unchanged")


@pytest.mark.parametrize(
    ("time", "disturbed", "verdict"),
    [(150, [2], "undecided"), (100, [2], "unchanged"), (150, [1, 2], "undecided"), (100, [1], "undecided")],
)
def test_a_disturbance_never_blames_and_a_disturbed_base_never_clears(time, disturbed, verdict):
    def conditions(pid):
        return Conditions(pid, 1980, "", [1, 2, 9], [9] if pid in disturbed else [])

    turns = gate(lambda is_base: [100 if is_base else time], conditions)
    assert turns.comparisons[0].verdict == verdict


@pytest.mark.parametrize(
    ("reading", "words"),
    [
        (Conditions(2, 1980, "", [1, 2, 9], [1]), ""),
        (Conditions(2, 1980, "", [71, 72], [71, 72]), ""),
        (Conditions(2, 1980, "", [71, 72, 73], []), "another process was using the GPU"),
        (Conditions(2, 1755, "", [1, 2], []), "the GPU's clock changed"),
    ],
    ids=["an idle neighbour", "a container", "a neighbour of a container", "a clock step"],
)
def test_what_counts_as_a_disturbance(reading, words):
    assert find_disturbance(reading, quiet(1), processes=2).why == words


@pytest.mark.parametrize(("base_clock", "verdict"), [(1900, "unchanged"), (1700, "undecided")])
def test_a_power_cap_that_both_sides_reach_clears_only_at_one_clock(base_clock, verdict):
    def conditions(pid):
        return Conditions(pid, base_clock if pid == 1 else 1900, "its power cap", [1, 2], [], is_only_capped=True)

    assert gate(lambda is_base: [100], conditions).comparisons[0].verdict == verdict


def test_a_noisier_case_needs_a_larger_slowdown_to_be_found():
    rng = random.Random(0)
    found = [
        smallest_detectable_slowdown([rng.gauss(1, noise) for _ in range(40)], Threshold(0.03), 100)
        for noise in (0.002, 0.02, 0.1)
    ]
    assert 0.03 < found[0] <= 0.04 < found[1] < found[2]


def test_a_case_in_doubt_gets_a_third_pair_of_processes_and_no_more():
    doubt = [Comparison("device_us", Summary.exactly(100), Summary.exactly(103), "undecided", 0.03, (1.02, 1.04))]
    assert [needs_another_round([doubt] * rounds, GPU) for rounds in (1, 2, 3)] == [True, True, False]


@pytest.mark.parametrize(("added_us", "verdict"), [(0, "unchanged"), (6, "regressed")])
def test_host_time_is_judged_at_one_pace_of_the_cores(added_us, verdict):
    def on_a_core(pace, microseconds):
        return Measurement({"host_us": Summary.of([microseconds * pace])}, control={"host_us": 8 * pace})

    rng = random.Random(0)
    for _ in range(50):
        base, head = rng.uniform(1, 1.6), rng.uniform(1, 1.6)
        turns = [(on_a_core(base, 30), on_a_core(head, (30 + added_us) * rng.gauss(1, 0.02))) for _ in range(3)]
        assert [it.verdict for it in compare_turns(turns, GPU, 1, {})] == [verdict]

"""The gate's statistics on recorded samples, and its handling of a disturbed GPU."""

import json
import os
import random
import sys
from types import SimpleNamespace

import pytest
from support.paths import RECORDED

from kernelgate.backends.base import DeviceSample
from kernelgate.backends.cuda import nvml, sanitizer, timer
from kernelgate.compare.confirmation import combine_rounds, needs_another_round
from kernelgate.compare.disturbance import find_disturbance
from kernelgate.compare.paired import compare_turns
from kernelgate.compare.power import smallest_detectable_slowdown
from kernelgate.gate.turns import take_turns
from kernelgate.measure.measurement import summarize_by_kernel
from kernelgate.records.case import Callee, Case, Operator
from kernelgate.records.measurement import Conditions, GpuKernel, Measurement, Summary
from kernelgate.records.metrics import Threshold
from kernelgate.records.requests import Reply, TimingDetails
from kernelgate.records.result import Comparison, Result
from kernelgate.records.run import Environment
from kernelgate.report.causes import describe_differences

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


def test_conditions_are_read_through_nvmls_own_names(monkeypatch):
    import pynvml

    answers = {
        "nvmlInit": None,
        "nvmlDeviceGetHandleByUUID": "card",
        "nvmlDeviceGetCurrentClocksThrottleReasons": pynvml.nvmlClocksThrottleReasonSwPowerCap | 1,
        "nvmlDeviceGetClockInfo": 1755,
        "nvmlDeviceGetComputeRunningProcesses": [SimpleNamespace(pid=pid) for pid in (7, 8)],
        "nvmlDeviceGetProcessUtilization": [SimpleNamespace(pid=pid, smUtil=40) for pid in (8, 99)],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    assert nvml.read_conditions("GPU-a") == Conditions(os.getpid(), 1755, "its power cap", [7, 8], [8], True)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert nvml.read_conditions("GPU-b") is None


def test_a_noisier_case_needs_a_larger_slowdown_to_be_found():
    rng = random.Random(0)
    found = [
        smallest_detectable_slowdown([rng.gauss(1, noise) for _ in range(40)], Threshold(0.03), 100)
        for noise in (0.002, 0.02, 0.1)
    ]
    assert 0.03 < found[0] <= 0.04 < found[1] < found[2]


def test_the_cause_names_the_kernel_that_moved_most_and_what_differs_in_it():
    def measured(time, spills, syncs, *others):
        main = GpuKernel("attend", 1, time, [8], {"BLOCK": "64"}, 255, spills, 1024, f"code{spills}")
        metrics = {"device_us": Summary.exactly(time), "syncs": Summary.exactly(syncs)}
        return Measurement(metrics, kernels=[*others, GpuKernel("plan", 1, 2.0), main])

    copy = GpuKernel("Memcpy DtoH", 1, 1.5)
    assert describe_differences(
        measured(100, 0, 0), measured(120, 6, 1, copy), ({"triton": "3.6"}, {"triton": "3.7"})
    ) == [
        "attend: 100 µs → 120 µs, spills 0 → 6, code code0 → code6",
        "Memcpy DtoH: new (launched 1×, 1.5 µs)",
        "host syncs 0 → 1",
        "triton 3.6 → 3.7",
    ]


def test_more_memory_is_named_before_a_kernel_whose_time_only_wavered():
    def measured(time, peak):
        metrics = {"device_us": Summary.exactly(time), "peak_bytes": Summary.exactly(peak)}
        return Measurement(metrics, kernels=[GpuKernel("attend", 1, time)])

    assert describe_differences(measured(10.6, 8 << 20), measured(10.8, 9 << 20), ({}, {})) == [
        "it holds 1 MiB more at its peak",
        "attend: 10.6 µs → 10.8 µs",
    ]


def test_a_case_in_doubt_gets_a_third_pair_of_processes_and_no_more():
    doubt = [Comparison("device_us", Summary.exactly(100), Summary.exactly(103), "undecided", 0.03, (1.02, 1.04))]
    assert [needs_another_round([doubt] * rounds, GPU) for rounds in (1, 2, 3)] == [True, True, False]


def test_a_trace_is_summed_by_kernel():
    fill = "void at::native::(anonymous namespace)::kernel<4, at::native::Fill<float> >(int, float)"
    samples = [DeviceSample(0, parts=(("_mine", 5.0), *[(timer.short_name(fill), time)] * 2)) for time in (1, 9, 2)]
    assert summarize_by_kernel(samples) == [GpuKernel("_mine", 1, 5), GpuKernel("kernel<4, Fill<float> >", 2, 4)]


def traced(*names):
    """Events of one trace. A name that begins with `cuda` is the host's, and launches the one after it."""
    events, correlation = [], 0
    for name, earlier in zip(names, ("", *names), strict=False):
        on_gpu = not name.startswith("cuda")
        correlation += not (on_gpu and earlier.startswith("cuda"))
        values = {"name": name, "correlation_id": correlation, "is_user_annotation": False}
        values["device_type"] = timer.DeviceType.CUDA if on_gpu else timer.DeviceType.CPU
        events.append(SimpleNamespace(**{key: lambda value=value: value for key, value in values.items()}))
    return events


def test_a_call_whose_record_cupti_lost_is_not_counted():
    mark, launch = "FillFunctor<c10::complex<double>>", "cudaLaunchKernel"
    whole = [launch, mark, launch, "mine", launch, mark]
    assert len(timer.split_into_complete_calls(traced(*whole, *whole))) == 2
    assert len(timer.split_into_complete_calls(traced(*whole, launch, mark, launch, launch, mark))) == 1
    assert timer.split_into_complete_calls(traced(launch, *whole[2:], *whole)) == []


def test_a_sanitizer_that_did_not_watch_is_no_pass():
    output = "========= Error: Target application terminated before first instrumented API call"
    result = sanitizer.ComputeSanitizer().add_finding(Result.of(CASE, "H100", "passed"), output)
    assert (result.verdict, result.reason, sanitizer.is_attached()) == ("error", "machinery_failed", False)


@pytest.mark.parametrize(("added_us", "verdict"), [(0, "unchanged"), (6, "regressed")])
def test_host_time_is_judged_at_one_pace_of_the_cores(added_us, verdict):
    def on_a_core(pace, microseconds):
        return Measurement({"host_us": Summary.of([microseconds * pace])}, control={"host_us": 8 * pace})

    rng = random.Random(0)
    for _ in range(50):
        base, head = rng.uniform(1, 1.6), rng.uniform(1, 1.6)
        turns = [(on_a_core(base, 30), on_a_core(head, (30 + added_us) * rng.gauss(1, 0.02))) for _ in range(3)]
        assert [it.verdict for it in compare_turns(turns, GPU, 1, {})] == [verdict]

"""How NVML, CUPTI and the sanitizer are read, without a GPU."""

import os
import sys
from types import SimpleNamespace

import pytest

from kernelgate.backends.base import DeviceSample
from kernelgate.backends.cuda import nvml, sanitizer, timer
from kernelgate.measure.measurement import summarize_by_kernel
from kernelgate.records.case import Callee, Case, Operator
from kernelgate.records.measurement import Conditions, GpuKernel
from kernelgate.records.result import Result

CASE = Case("a/forward", "perf", Operator("a", Callee("k:f"), "r:f", "i:f"), {})
MARK, LAUNCH = "FillFunctor<c10::complex<double>>", "cudaLaunchKernel"


def test_conditions_are_read_through_nvmls_own_names(monkeypatch):
    import pynvml

    answers = {
        "nvmlInit": None,
        "nvmlDeviceGetHandleByUUID": "card",
        "nvmlDeviceGetCurrentClocksEventReasons": pynvml.nvmlClocksThrottleReasonSwPowerCap | 1,
        "nvmlDeviceGetClockInfo": 1755,
        "nvmlDeviceGetComputeRunningProcesses": [SimpleNamespace(pid=pid) for pid in (7, 8)],
        "nvmlDeviceGetProcessUtilization": [SimpleNamespace(pid=pid, smUtil=40) for pid in (8, 99)],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    assert nvml.read_conditions("GPU-a") == Conditions(os.getpid(), 1755, "its power cap", [7, 8], [8], True)

    def has_no_samples(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetProcessUtilization", has_no_samples)
    assert nvml.read_conditions("GPU-a") == Conditions(os.getpid(), 1755, "its power cap", [7, 8], [], True)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert nvml.read_conditions("GPU-b") is None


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
    whole = [LAUNCH, MARK, LAUNCH, "mine", LAUNCH, MARK]
    assert len(timer.split_into_complete_calls(traced(*whole, *whole))) == 2
    assert len(timer.split_into_complete_calls(traced(*whole, LAUNCH, MARK, LAUNCH, LAUNCH, MARK))) == 1
    assert timer.split_into_complete_calls(traced(LAUNCH, *whole[2:], *whole)) == []


@pytest.mark.parametrize(("stream", "end_ns", "unjoined"), [(9, 31, ("mine",)), (9, 30, ()), (7, 31, ())])
def test_work_is_unjoined_if_it_outlasts_the_end_marker_on_another_stream(monkeypatch, stream, end_ns, unjoined):
    events = traced(LAUNCH, MARK, LAUNCH, "mine", LAUNCH, MARK)
    for event in events:
        event.start_ns, event.end_ns, event.device_resource_id = lambda: 0, lambda: 30, lambda: 7
    events[3].end_ns, events[3].device_resource_id = lambda: end_ns, lambda: stream
    trace = SimpleNamespace(kineto_results=SimpleNamespace(events=lambda: events))
    monkeypatch.setattr(timer, "_trace", lambda *_: trace)
    [sample] = timer.CuptiTimer().sample(None, 1, 0.0)
    assert (sample.launches, sample.unjoined_kernels) == (1, unjoined)


def test_a_sanitizer_that_did_not_watch_is_no_pass():
    output = "========= Error: Target application terminated before first instrumented API call"
    result = sanitizer.ComputeSanitizer().add_finding(Result.of(CASE, "H100", "passed"), output)
    assert (result.verdict, result.reason, sanitizer.is_attached()) == ("error", "machinery_failed", False)

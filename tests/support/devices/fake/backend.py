import time
from types import SimpleNamespace

import torch

from kernelgate.backends.base import Backend, DeviceSample
from kernelgate.measure import measurement
from kernelgate.records.measurement import Conditions, GpuKernel
from kernelgate.records.result import Gap, Reason
from kernelgate.records.run import Environment

meter = SimpleNamespace(microseconds=0.0, bytes=0, throttled_by="", gaps=[], trouble=None, ptxas="12.8")
# The host's clock, and the kernels that are not torch's. None says that nobody can tell.
meter.seconds, meter.not_torchs = 0.0, None
meter.unjoined, meter.busy_pids = (), []


def cost(microseconds=100, bytes=0, throttled_by="", host_us=0):
    meter.microseconds += microseconds
    meter.seconds += host_us / 1e6
    meter.bytes, meter.throttled_by = bytes, throttled_by


class Timer:
    def sample(self, prepare, count, seconds_a_call):
        if meter.trouble:
            raise meter.trouble
        call, before = prepare(), meter.microseconds
        call()
        spent = meter.microseconds - before
        return [DeviceSample(spent, 1, 0, (("scale", spent),), meter.not_torchs, meter.unjoined)] * count

    def describe_launches(self, prepare):
        return {"scale": GpuKernel("scale", 0, grid=[8, 1, 1], registers=24, shared_bytes=512)}


class FakeBackend(Backend):
    name, device, timer = "fake", torch.device("cpu"), Timer()
    repeat_seconds = 0

    def __init__(self, sanitized=False):
        super().__init__(sanitized)
        # The host's clock moves only as kernels say, so that a busy machine changes no verdict.
        measurement.time = SimpleNamespace(perf_counter=lambda: meter.seconds, monotonic=time.monotonic)

    @staticmethod
    def is_present():
        return True

    def describe(self):
        return Environment(self.name, "Fake", "scripted", "card", {"ptxas": meter.ptxas})

    def peak_bytes(self, call):
        meter.bytes = 0
        call()
        return meter.bytes

    def describe_shortfall(self, needs):
        return "it has 1 GB" if (needs.memory_gb or 0) > 1 else ""

    def conditions(self):
        return Conditions(1, 1000, meter.throttled_by, [1], meter.busy_pids, meter.throttled_by == "its power cap")

    def gaps(self, conditions):
        return [Gap(what, Reason(cause)) for what, cause in meter.gaps]

"""Implements the backend for a machine without a GPU."""

import itertools

import torch
from torch.autograd.profiler import profile

from ...records.case import Requirements
from ...records.run import HOST_CLOCK, Environment
from ..base import Backend, DeviceCall, software_versions


class CpuBackend(Backend):
    """Runs cases on the host, and times them by its clock."""

    name = "cpu"
    device = torch.device("cpu")

    @staticmethod
    def is_present() -> bool:
        """Return True, since every machine has a CPU."""
        return True

    def describe(self) -> Environment:
        """Return an `Environment` record: the device is "cpu", the host's clock times it, and the software versions."""
        return Environment(self.name, self.name, HOST_CLOCK, versions=software_versions())

    def peak_bytes(self, call: DeviceCall) -> int:
        """Run a call under torch's profiler, and return the most bytes that it had allocated at once."""
        with profile(profile_memory=True, use_kineto=True) as profiler:
            call()
        events = profiler.kineto_results.events() if profiler.kineto_results else []
        changes = sorted((event for event in events if event.name() == "[memory]"), key=lambda event: event.start_ns())
        return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))

    def describe_shortfall(self, needs: Requirements) -> str:
        """Return "this is a CPU", as the reason why this device does not meet a test case's GPU requirements."""
        return "this is a CPU"

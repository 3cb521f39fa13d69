"""Reads a GPU's clock rate, throttling and processes through NVML. It changes no setting."""

import functools
import os
import time
from typing import Any

from ...records.measurement import Conditions

_POWER_CAP = 0x04
# Bits of NVML's clock event reasons. The others mean an idle card, or a clock that was set on purpose.
_THROTTLES = {_POWER_CAP: "its power cap", 0x20 | 0x40: "heat", 0x80: "its power supply", 0x08: "a hardware slowdown"}
_RECENT_SECONDS = 2


def read_conditions(uuid: str) -> Conditions | None:
    """Return a GPU's clock rate, throttling and processes, or None if NVML is missing or fails."""
    opened = _open_gpu(uuid)
    if not opened:
        return None
    nvml, gpu = opened
    try:
        reasons = nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)
        clock = nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)
        pids = [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
    except nvml.NVMLError:
        return None
    try:
        samples = nvml.nvmlDeviceGetProcessUtilization(gpu, int((time.time() - _RECENT_SECONDS) * 1e6))
        busy = [pid for pid in pids if any(sample.pid == pid and sample.smUtil for sample in samples)]
    except nvml.NVMLError as error:
        has_no_samples = error.value == nvml.NVML_ERROR_NOT_FOUND  # so no process has run anything lately
        busy = [] if has_no_samples else pids
    throttles = [name for bits, name in _THROTTLES.items() if reasons & bits]
    is_only_power_capped = throttles == [_THROTTLES[_POWER_CAP]]
    return Conditions(os.getpid(), clock, " and ".join(throttles), pids, busy, is_only_power_capped)


@functools.cache
def _open_gpu(uuid: str) -> tuple[Any, Any] | None:
    """Initialise NVML, and return the pynvml module and the GPU's handle, or None if either cannot be had."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        return None

"""The GPU's clock, throttling and other users, through NVML. It only reads."""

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
    """Read one GPU's conditions. None where NVML is missing or will not say."""
    if not (opened := _open(uuid)):
        return None
    nvml, gpu = opened
    try:
        reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
        clock = nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)
        pids = [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
    except nvml.NVMLError:
        return None
    try:
        samples = nvml.nvmlDeviceGetProcessUtilization(gpu, int((time.time() - _RECENT_SECONDS) * 1e6))
        busy = [pid for pid in pids if any(each.pid == pid and each.smUtil for each in samples)]
    except nvml.NVMLError:
        busy = pids
    throttles = [name for bits, name in _THROTTLES.items() if reasons & bits]
    return Conditions(os.getpid(), clock, " and ".join(throttles), pids, busy, throttles == [_THROTTLES[_POWER_CAP]])


@functools.cache
def _open(uuid: str) -> tuple[Any, Any] | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        return None

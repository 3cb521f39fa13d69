"""The backend of an NVIDIA GPU."""

import ctypes
import functools
import hashlib
import re
import warnings
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch
from packaging.specifiers import SpecifierSet

from ...errors import InfrastructureError
from ...records.case import Requirements
from ...records.measurement import Conditions
from ...records.result import Gap, Reason
from ...records.run import Environment
from ..base import Backend, Call, software_versions
from ..triton import compiler
from . import nvml, sanitizer
from .timer import CuptiTimer, open_timer

_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_NOT_INITIALIZED = 3
_BLOCKING_SYNC = 4
_CACHE_KEPT_BYTES = 1 << 30
_SHARE_KEPT = 0.25


class _Streams:
    @functools.cached_property
    def _side(self) -> torch.cuda.Stream:
        """Make one side stream for all cases, as each stream gets a memory pool and library workspaces of its own."""
        return torch.cuda.Stream()

    def on_side(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._side)

    def on_default(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(torch.cuda.default_stream())

    def delay(self, seconds: float) -> None:
        """Make the stream wait for a sleep on the host. A spinning kernel would take the GPU from the other workers."""
        stream, microseconds = (
            ctypes.c_void_p(it) for it in (torch.cuda.current_stream().cuda_stream, int(seconds * 1e6))
        )
        if error := ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, ctypes.CDLL(None).usleep, microseconds):
            raise InfrastructureError(f"a stream could not be held up: CUDA's error {error}")


class _Graphs:
    has_broken = False

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def capture(self, call: Call) -> tuple[Call, object]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), warnings.catch_warnings(action="ignore"):
            call()  # libraries set their workspaces up for each stream
            torch.cuda.synchronize()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                # A wait for the device would break the capture. This way torch raises before it gets that far.
                torch.cuda.set_sync_debug_mode("error")
                returned = call()
            finally:
                torch.cuda.set_sync_debug_mode("default")
                self._end(graph)
        return graph.replay, returned

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # A broken capture leaves torch's generator and allocator believing that it goes on.
            self.has_broken = True
            raise


class CudaBackend(Backend):
    name = "cuda"
    most_elements_checked_whole = 1 << 27
    repeat_seconds = 0.015
    control_elements = 1 << 23
    memory_samples = 3
    alignment = 16  # torch's own attention faults otherwise

    def __init__(self, sanitized: bool = False) -> None:
        super().__init__(sanitized)
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.streams, self.graphs = _Streams(), None if sanitized else _Graphs()
        self._gpu = torch.cuda.get_device_properties(self.device)
        if sanitized:
            self._require_sanitizer()

    @staticmethod
    def is_present() -> bool:
        return not torch.version.hip and torch.cuda.is_available()

    @staticmethod
    def survives_fork() -> bool:
        try:
            driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            return True
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _NOT_INITIALIZED)

    @functools.cached_property
    def timer(self) -> CuptiTimer | None:  # type: ignore[override]
        """Open the timer. There is none under compute-sanitizer, which stops working once a trace is started."""
        return None if self.sanitized else open_timer()  # type: ignore[return-value]

    def describe(self) -> Environment:
        versions = (
            software_versions() | {"cuda": str(torch.version.cuda)} | _driver_version() | compiler.ptxas_version()
        )
        card = hashlib.sha256(str(self._gpu.uuid).encode()).hexdigest()[:8]  # baselines are published
        # Once CUPTI has been tried it slows every launch, so a command that times nothing takes it on trust.
        timer = self.timer if self.may_time or self.sanitized else CuptiTimer
        return Environment(self.name, self._gpu.name, timer.method if timer else "none", card, versions)

    def gaps(self, conditions: Conditions | None) -> list[Gap]:
        gaps = []
        if not isinstance(self.timer, CuptiTimer):
            what = "CUPTI is not available, so CUDA events timed the calls and host syncs were not counted"
            gaps.append(Gap(what, Reason.UNMEASURED))
        if not self._reports_bytes:
            what = (
                "torch's allocator reports no requested bytes (as with cudaMallocAsync), so peak memory was not judged"
            )
            gaps.append(Gap(what, Reason.UNMEASURED))
        if not conditions:
            what = "NVML cannot be read, so throttling and other users of the GPU went unseen"
            gaps.append(Gap(what, Reason.UNMONITORED))
        return gaps

    def begin_case(self) -> None:
        compiler.keep_ptxas()

    def end_case(self) -> None:
        torch.cuda.set_stream(torch.cuda.default_stream(self.device))

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def sleep_while_waiting(self) -> None:
        ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxSetFlags_v2(self.device.index, _BLOCKING_SYNC)

    def generators(self) -> list[torch.Generator]:
        return [torch.default_generator, torch.cuda.default_generators[self.device.index]]

    def shortfall(self, needs: Requirements) -> str:
        capability, memory_gb = f"{self._gpu.major}.{self._gpu.minor}", self._gpu.total_memory / 1e9
        is_enough = capability in SpecifierSet(needs.capability or "") and memory_gb >= (needs.memory_gb or 0)
        return "" if is_enough else f"this GPU has {capability} and {memory_gb:.0f} GB"

    def conditions(self) -> Conditions | None:
        return nvml.read_conditions(f"GPU-{self._gpu.uuid}")

    def peak_bytes(self, call: Call) -> int | None:
        return _requested_peak(call) if self._reports_bytes else None

    def allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated() if self._reports_bytes else 0

    def leaves_room(self) -> bool:
        return self._reserved_bytes() < _SHARE_KEPT * self._gpu.total_memory

    def release_memory(self) -> None:
        if self._reserved_bytes() > _CACHE_KEPT_BYTES:
            torch.cuda.empty_cache()

    @functools.cached_property
    def _reports_bytes(self) -> bool:
        with suppress(RuntimeError, KeyError):  # a pluggable allocator keeps no statistics at all
            return _requested_peak(lambda: torch.empty(1024, device=self.device)) > 0
        return False

    def _reserved_bytes(self) -> int:
        with suppress(RuntimeError):
            return torch.cuda.memory_reserved()
        return 0

    def _require_sanitizer(self) -> None:
        torch.zeros(1, device=self.device).item()  # it attaches with the first context
        if not sanitizer.is_attached():
            raise InfrastructureError("compute-sanitizer started the worker but never attached to it")


def _requested_peak(call: Call) -> int:
    """Count requested bytes, since what the allocator rounds them up to depends on its history."""

    def requested() -> dict[str, int]:
        return dict(torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"])

    torch.cuda.reset_peak_memory_stats()
    held = requested()["current"]
    call()
    return requested()["peak"] - held


@functools.cache
def _driver_version() -> dict[str, str]:
    found = _DRIVER_VERSION.is_file() and re.search(r"\d{3}\.[\d.]+", _DRIVER_VERSION.read_text())
    return {"driver": found[0]} if found else {}

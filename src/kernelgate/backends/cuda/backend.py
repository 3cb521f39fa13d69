"""Implements the backend for an NVIDIA GPU."""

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
from ..base import Backend, DeviceCall, software_versions
from ..triton import compiler
from . import nvml, sanitizer
from .timer import CuptiTimer, open_timer

_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_CUDA_ERROR_NOT_INITIALIZED = 3
_CU_CTX_SCHED_BLOCKING_SYNC = 4
# The allocator's cache is emptied only above this size.
_MAX_CACHED_BYTES = 1 << 30
# A process that reserves less than this fraction of the GPU's memory leaves room for another.
_MAX_FRACTION_WHEN_SHARING = 0.25


class _CudaStreams:
    """Switches between CUDA streams, and stalls them."""

    @functools.cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        """Return the non-default CUDA stream that all test cases share, creating it at first use.

        Each new stream would get its own memory pool and workspaces.
        """
        return torch.cuda.Stream()

    def on_side(self) -> AbstractContextManager[object]:
        """Return a context in which work is queued on a stream other than the default one."""
        return torch.cuda.stream(self._side_stream)

    def on_default(self) -> AbstractContextManager[object]:
        """Return a context in which work is queued on the default stream."""
        return torch.cuda.stream(torch.cuda.default_stream())

    def delay(self, seconds: float) -> None:
        """Stall the current CUDA stream for `seconds`, without blocking the caller.

        This queues a host function that sleeps, since a spinning kernel would take the GPU from other processes.
        """
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        microseconds = ctypes.c_void_p(int(seconds * 1e6))
        if error := ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, ctypes.CDLL(None).usleep, microseconds):
            raise InfrastructureError(f"a stream could not be held up: CUDA's error {error}")


class _CudaGraphs:
    """Captures calls into CUDA graphs."""

    has_broken = False

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        """Return the one stream on which all graphs are captured."""
        return torch.cuda.Stream()

    def capture(self, call: DeviceCall) -> tuple[DeviceCall, object]:
        """Warm a call up and capture it. Return a function that replays the graph, and the call's return value."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capture_stream), warnings.catch_warnings(action="ignore"):
            call()  # libraries set their workspaces up for each stream
            torch.cuda.synchronize()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                # A wait for the device would break the capture. This way torch raises before it gets that far.
                torch.cuda.set_sync_debug_mode("error")
                returned = call()
            finally:
                torch.cuda.set_sync_debug_mode("default")
                self._end_capture(graph)
        return graph.replay, returned

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        """End a graph's capture. If that fails, set `has_broken` and raise the error."""
        try:
            graph.capture_end()
        except RuntimeError:
            # A broken capture leaves torch's generator and allocator believing that it goes on.
            self.has_broken = True
            raise


class CudaBackend(Backend):
    """Runs cases on the current CUDA device."""

    name = "cuda"
    max_elements_checked_in_full = 1 << 27
    repeat_seconds = 0.015
    control_elements = 1 << 23
    memory_samples = 3
    alignment = 16  # torch's own attention faults otherwise

    def __init__(self, sanitized: bool = False) -> None:
        super().__init__(sanitized)
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.streams = _CudaStreams()
        self.graphs = None if sanitized else _CudaGraphs()
        self._gpu = torch.cuda.get_device_properties(self.device)
        if sanitized:
            self._require_sanitizer()

    @staticmethod
    def is_present() -> bool:
        """Return whether torch finds an NVIDIA GPU."""
        return not torch.version.hip and torch.cuda.is_available()

    @staticmethod
    def survives_fork() -> bool:
        """Return whether CUDA's driver is still uninitialised in this process, so that a fork could use the GPU."""
        try:
            driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            return True
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_ERROR_NOT_INITIALIZED)

    @functools.cached_property
    def timer(self) -> CuptiTimer | None:  # type: ignore[override]
        """Return the GPU's timer, or None under compute-sanitizer, which stops working once a trace is started."""
        return None if self.sanitized else open_timer()  # type: ignore[return-value]

    def describe(self) -> Environment:
        """Return the GPU's model, a digest of its UUID, the timing method and the software's versions."""
        versions = software_versions() | {"cuda": str(torch.version.cuda)}
        versions |= _driver_version() | compiler.ptxas_version(10 * self._gpu.major + self._gpu.minor)
        card = hashlib.sha256(str(self._gpu.uuid).encode()).hexdigest()[:8]  # baselines are published
        # Once CUPTI has been tried it slows every launch, so a command that times nothing assumes that it works.
        timer = self.timer if self.may_time or self.sanitized else CuptiTimer
        return Environment(self.name, self._gpu.name, timer.method if timer else "none", card, versions)

    def gaps(self, conditions: Conditions | None) -> list[Gap]:
        """List, for the report, the measurements that are lost because CUPTI, allocator statistics or NVML are missing.

        `conditions` is NVML's reading of the GPU's state, or None if it could not be read.
        """
        gaps = []
        if not isinstance(self.timer, CuptiTimer):
            what = "CUPTI is not available, so CUDA events timed the calls and host syncs were not counted"
            gaps.append(Gap(what, Reason.UNMEASURED))
        if not self._has_memory_stats:
            what = (
                "torch's allocator reports no requested bytes (as with cudaMallocAsync), so peak memory was not judged"
            )
            gaps.append(Gap(what, Reason.UNMEASURED))
        if not conditions:
            what = "NVML cannot be read, so throttling and other users of the GPU went unseen"
            gaps.append(Gap(what, Reason.UNMONITORED))
        return gaps

    def begin_case(self) -> None:
        """Pin the ptxas that Triton uses, so that torch.compile cannot replace it."""
        compiler.pin_ptxas()

    def end_case(self) -> None:
        """Make the default stream current again, since a case may have switched streams."""
        torch.cuda.set_stream(torch.cuda.default_stream(self.device))

    def synchronize(self) -> None:
        """Wait for all the work that is queued on the GPU."""
        torch.cuda.synchronize()

    def sleep_while_waiting(self) -> None:
        """Make later waits for the GPU sleep instead of spin."""
        ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxSetFlags_v2(self.device.index, _CU_CTX_SCHED_BLOCKING_SYNC)

    def generators(self) -> list[torch.Generator]:
        """Return the default random number generators of the host and this GPU."""
        return [torch.default_generator, torch.cuda.default_generators[self.device.index]]

    def describe_shortfall(self, needs: Requirements) -> str:
        """Describe this GPU's compute capability and memory if either falls short of `needs`, or else return ""."""
        capability = f"{self._gpu.major}.{self._gpu.minor}"
        memory_gb = self._gpu.total_memory / 1e9
        is_enough = capability in SpecifierSet(needs.capability or "") and memory_gb >= (needs.memory_gb or 0)
        return "" if is_enough else f"this GPU has {capability} and {memory_gb:.0f} GB"

    def conditions(self) -> Conditions | None:
        """Return the GPU's present clock rate, throttling and processes, or None if NVML cannot be read."""
        return nvml.read_conditions(f"GPU-{self._gpu.uuid}")

    def peak_bytes(self, call: DeviceCall) -> int | None:
        """Run a call and return its peak of requested GPU memory, or None if the allocator does not report that."""
        return _measure_requested_peak(call) if self._has_memory_stats else None

    def count_failed_allocations(self) -> int:
        """Return how often torch's allocator has run out of GPU memory in this process, or 0 if it does not say."""
        return int(torch.cuda.memory_stats()["num_ooms"]) if self._has_memory_stats else 0

    def allocated_bytes(self) -> int:
        """Return the bytes that tensors now take on the GPU, or 0 if the allocator does not report them."""
        return torch.cuda.memory_allocated() if self._has_memory_stats else 0

    def has_room_to_share(self) -> bool:
        """Return whether this process reserves so little GPU memory that another can run the same case beside it."""
        return self._reserved_bytes() < _MAX_FRACTION_WHEN_SHARING * self._gpu.total_memory

    def release_memory(self) -> None:
        """Empty the allocator's cache if it is large, so that other processes can use the memory."""
        if self._reserved_bytes() > _MAX_CACHED_BYTES:
            torch.cuda.empty_cache()

    @functools.cached_property
    def _has_memory_stats(self) -> bool:
        """Return whether torch's allocator keeps statistics of the bytes that are requested."""
        with suppress(RuntimeError, KeyError):  # a pluggable allocator keeps no statistics at all
            return _measure_requested_peak(lambda: torch.empty(1024, device=self.device)) > 0
        return False

    def _reserved_bytes(self) -> int:
        """Return the bytes of GPU memory that torch's allocator holds, or 0 if it does not report them."""
        with suppress(RuntimeError):
            return torch.cuda.memory_reserved()
        return 0

    def _require_sanitizer(self) -> None:
        """Raise InfrastructureError unless compute-sanitizer has attached to this process."""
        torch.zeros(1, device=self.device).item()  # it attaches with the first context
        if not sanitizer.is_attached():
            raise InfrastructureError("compute-sanitizer started the worker but never attached to it")


def _measure_requested_peak(call: DeviceCall) -> int:
    """Run a call, and return the most GPU memory that it had requested at once, in bytes.

    Requested bytes are counted, since what the allocator rounds them up to depends on its history.
    """

    def read_requested_bytes() -> dict[str, int]:
        """Return the allocator's statistics of requested bytes, such as "current" and "peak"."""
        return dict(torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"])

    torch.cuda.reset_peak_memory_stats()
    held = read_requested_bytes()["current"]
    call()
    return read_requested_bytes()["peak"] - held


@functools.cache
def _driver_version() -> dict[str, str]:
    """Return {"driver": version} for NVIDIA's kernel driver, or {} if the version cannot be read."""
    if not _DRIVER_VERSION.is_file():
        return {}
    found = re.search(r"\d{3}\.[\d.]+", _DRIVER_VERSION.read_text())
    return {"driver": found[0]} if found else {}

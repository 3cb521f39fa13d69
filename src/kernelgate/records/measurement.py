"""Defines what timing a case gives: metrics, samples and descriptions of the kernels."""

import math
import statistics
from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from .metrics import MetricName
from .targets import Target


class Summary(Struct, frozen=True):
    """The 20th, 50th and 80th percentiles of a metric's samples, and their typical value."""

    p20: float
    p50: float
    p80: float
    # The interquartile mean, which verdicts use: as robust as the median, but not stuck on the clock's 32 ns steps.
    typical: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        """Summarise samples by their percentiles and interquartile mean, rounded to three decimals."""
        ordered = sorted(samples)
        if ordered[0] == ordered[-1]:
            return cls.exactly(ordered[0])
        deciles = statistics.quantiles(ordered, n=10, method="inclusive")
        trim = (len(ordered) + 1) // 4
        middle = statistics.fmean(ordered[trim : len(ordered) - trim])
        return cls(*(round(value, 3) for value in (deciles[1], deciles[4], deciles[7], middle)))

    @classmethod
    def exactly(cls, value: float) -> Self:
        """Return the summary of a value without spread, whose percentiles are all equal."""
        rounded = round(value, 3)
        return cls(rounded, rounded, rounded, rounded)

    def __post_init__(self) -> None:
        """Raise ValueError if a figure is negative, infinite or NaN."""
        if not all(0 <= value < math.inf for value in (self.p20, self.p50, self.p80, self.typical)):
            raise ValueError("a measured value must be finite and not negative")


# A kernel's name and the values of its constants are stored up to these lengths, without a mark.
MAX_KERNEL_NAME_LENGTH = 120
MAX_CONSTANT_LENGTH = 60


class GpuKernel(Struct, frozen=True, omit_defaults=True):
    """One kernel, copy or memset within a call. Only Triton's kernels have `spills` and `code`."""

    name: str
    # How often one call launches the kernel.
    launches: int
    device_us: float | None = None
    grid: list[int] = []
    # The constexpr arguments and launch options, or the block of a kernel that is not Triton's.
    constants: dict[str, str] = {}
    registers: int | None = None
    spills: int | None = None
    shared_bytes: int | None = None
    # A digest of the compiled code.
    code: str = ""
    # The remaining fields are set only without a GPU. None for `tensor_cores` also means that the kernel has no dot.
    tensor_cores: bool | None = None
    wide_loads: bool | None = None
    # The next three describe the kernel's loops. None for `pipelined` also means that no loop feeds tensor cores.
    narrow_loads: int | None = None
    pipelined: bool | None = None
    slow_math: bool | None = None
    # The constexpr arguments that are the extent of a tile.
    tiles: dict[str, int] = {}


class Conditions(Struct, frozen=True):
    """The state of the GPU just after the process `pid` timed something on it."""

    pid: int
    clock_mhz: int
    # The causes of throttling, in words. Empty if there was none.
    throttled_by: str
    # The processes that have the GPU open, and those of them that were using it.
    pids: list[int]
    busy_pids: list[int]
    # Whether only the power cap throttled the GPU, which a heavy kernel reaches by itself.
    is_only_capped: bool = False


class Measurement(Struct, frozen=True, omit_defaults=True):
    """All that was measured or counted for one perf case."""

    metrics: dict[MetricName, Summary]
    # The samples behind the main time: device time on a GPU, wall time otherwise.
    samples_us: list[float] = []
    # The times of a fixed kernel in the same process, which tell a slow machine from a slow change.
    control: dict[MetricName, float] = {}
    # The work of one call, as the operator's `work` function gives it.
    flops: float | None = None
    bytes_moved: float | None = None
    kernels: list[GpuKernel] = []
    # Each autotuner's choice, by its kernel's name and a digest of its code, configs and key.
    tuned: dict[str, str] = {}
    # The seed of the inputs whose work was counted, and the target that the kernels were compiled for.
    seed: int | None = None
    target: Target | None = None

    @property
    def main_metric(self) -> MetricName:
        """Return the name of the main metric: device time, or else wall time.

        An imported measurement may have neither, and gives its first metric.
        """
        times: tuple[MetricName, ...] = ("device_us", "wall_us")
        return next(name for name in (*times, *self.metrics) if name in self.metrics)

    @property
    def time(self) -> Summary:
        """Return the summary of the main metric, which is device time where there is one, and otherwise wall time."""
        return self.metrics[self.main_metric]

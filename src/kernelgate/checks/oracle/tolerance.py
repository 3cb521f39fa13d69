"""How far one tensor may lie from the truth. docs/checks.md gives the rule and its reasons."""

import math
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import torch

from .observation import unpacked

_ROW_NOISE_FACTOR, _ROW_FLOOR = 8, 2
_RMS_NOISE_FACTOR, _RMS_FLOOR = 2, 0.5
_FEWEST_FOR_RMS = 64
# Above this relative noise the problem is ill conditioned, as when a constant row is normalised.
_MOST_NOISE = 0.1
# In fp32 nothing is accumulated in a wider type, and fast exp, division and square root are a few steps off.
_FULL_PRECISION_FLOOR = 32
_FULL_PRECISION_NOISE_WEIGHT = 8
# How many times the usual noise, relative to its values, marks a row as mostly cancelling.
_CANCELLING = 16
# A response this far from the tangent's is a step, not a curve.
_JUMP_OVER_TANGENT = 0.75


@dataclass(frozen=True)
class Deviation:
    """The worst error in proportion to its limit, and the elements that are over theirs."""

    error: float
    limit: float
    measure: Literal["largest", "rms"]
    worst: int
    off: torch.Tensor

    @property
    def passes(self) -> bool:
        return self.error <= self.limit


class Tolerance(ABC):
    """Built from the truth and the yardstick; each noisy run then widens it."""

    # The tensor holds integers, or floats so narrow that each step counts.
    is_stepped: ClassVar[bool]

    def __init__(self, truth: torch.Tensor, yardstick: torch.Tensor) -> None:
        self.shape, self.dtype, self.device = yardstick.shape, yardstick.dtype, yardstick.device
        self.is_inexact = yardstick.is_floating_point() or yardstick.is_complex()
        self.truth = self.rows(truth)

    def rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Reshape a tensor to a matrix, in the widest type of its kind."""
        tensor = unpacked(tensor.detach())
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj()).flatten(max(tensor.ndim - 1, 0))
        width = tensor.shape[-1] if tensor.ndim and tensor.numel() else 1
        return tensor.to(torch.float64 if self.is_inexact else torch.int64).contiguous().view(-1, width)

    @cached_property
    def is_finite(self) -> torch.Tensor:
        """For each element of the truth, whether it is finite."""
        return finite(self.truth)

    @property
    def is_well_conditioned(self) -> bool:
        """Whether rounding alone leaves the result recognisable."""
        return True

    def deviation(self, actual: torch.Tensor) -> Deviation:
        """Measure a tensor of the right shape against the truth and its limits."""
        return self._deviation(self.rows(actual))

    def severity(self, name: str, actual: torch.Tensor) -> dict[str, float]:
        """Measure how wrong a tensor is, in figures that can be set beside another revision's."""
        rows = self.rows(actual)
        errors = self._countable((rows - self.truth).double())
        figures = {
            "elements off": self._deviation(rows).off.sum(),
            "elements not finite": (~finite(rows) & self.is_finite).sum(),
            "largest error": errors.max() if errors.numel() else 0,
            "RMS error": _rms(errors),
        }
        return {f"{name}: {what}": min(float(figure), sys.float_info.max) for what, figure in figures.items()}

    @abstractmethod
    def add_noisy_run(self, tensor: torch.Tensor, weight: float | None = None) -> None: ...

    @abstractmethod
    def finds_alike(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Whether rounding can explain the difference between two results."""

    @abstractmethod
    def truth_is_zero(self) -> bool: ...

    @abstractmethod
    def _deviation(self, rows: torch.Tensor) -> Deviation: ...

    def _countable(self, values: torch.Tensor) -> torch.Tensor:
        return values.abs().nan_to_num(0.0, 0.0)


class Margin(Tolerance):
    """Limits for floats of 16 bits or more, on each row's largest error and on the RMS error."""

    is_stepped = False

    def __init__(
        self,
        truth: torch.Tensor,
        yardstick: torch.Tensor,
        case_eps: float,
        looseness: float = 1.0,
        is_gradient: bool = False,
    ) -> None:
        super().__init__(truth, yardstick)
        self._is_gradient = is_gradient
        self._looseness = looseness
        self._absolute: torch.Tensor | float = 0.0
        self.eps = max(case_eps, torch.finfo(self.dtype).eps)
        self._full_precision = self.eps <= torch.finfo(torch.float32).eps
        self._noise_weight = _FULL_PRECISION_NOISE_WEIGHT if self._full_precision else 1
        rows = self.rows(yardstick)
        self.ignored = self.is_finite & ~finite(rows)
        error = self._countable(rows - self.truth)
        self._noise, self._rms_noise = error.amax(dim=1, keepdim=True), _rms(error)
        # How far each element can move when rounding tips it over a discontinuity.
        self._jumps: torch.Tensor | None = None

    def add_noisy_run(self, tensor: torch.Tensor, weight: float | None = None) -> None:
        if tensor.shape == self.shape:
            error = (weight or self._noise_weight) * self._countable(self.rows(tensor) - self.truth)
            self._rms_noise = torch.maximum(self._rms_noise, _rms(error))
            self._raise_row_noise(error)

    def add_row_noise(self, truth: torch.Tensor, noisy: torch.Tensor) -> None:
        """Widen the rows' limits by a pair of runs with another incoming gradient. The RMS limit needs no such help."""
        if truth.shape == noisy.shape == self.shape:
            self._raise_row_noise(self._noise_weight * self._countable(self.rows(noisy) - self.rows(truth)))

    def ignore_what_is_undefined(self) -> None:
        self.ignored |= ~self.is_finite
        self.__dict__.pop("_limits", None)

    def widen(self, factor: float, absolute: torch.Tensor | float) -> None:
        self._looseness *= factor
        self._absolute = absolute
        self.__dict__.pop("_limits", None)

    @property
    def largest_limit(self) -> torch.Tensor | float:
        return self._limits[0].max() if self.truth.numel() else 0.0

    def add_jump(self, far: torch.Tensor, near: torch.Tensor, ratio: float) -> None:
        """Note discontinuities, from two runs nudged the same way, `far` by `ratio` times as much as `near`."""
        if not far.shape == near.shape == self.shape or not self.truth.numel():
            return
        moved = self.rows(far) - self.truth
        tangent = ratio * (self.rows(near) - self.truth)
        unexplained = self._countable(moved - tangent)
        is_step = (unexplained > self._limits[0]) & (unexplained > _JUMP_OVER_TANGENT * tangent.abs())
        jump = self._countable(moved) * is_step.any(dim=1, keepdim=True)
        self._jumps = jump if self._jumps is None else torch.maximum(self._jumps, jump)

    def finds_alike(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Whether two results are within twice the limit of each other."""
        if not first.shape == second.shape == self.shape:
            return first.shape == second.shape
        one, other = self.rows(first), self.rows(second)
        same = (one == other) | (one.isnan() & other.isnan()) | self.ignored
        size = torch.maximum(one.abs(), other.abs()).nan_to_num(0, 0)
        return bool((same | ((one - other).abs() <= 2 * self._limits[0] + 4 * self.eps * size)).all())

    @property
    def relative_noise(self) -> float:
        """The noise as a share of the largest value. Near 1, rounding alone can change the result entirely."""
        largest = float(self._countable(self.truth).max()) if self.truth.numel() else 0.0
        return float(self._noise.max()) / largest if largest else 0.0

    @property
    def is_well_conditioned(self) -> bool:
        return self.relative_noise <= _MOST_NOISE

    def _raise_row_noise(self, error: torch.Tensor) -> None:
        self._noise = torch.maximum(self._noise, error.amax(dim=1, keepdim=True))
        self.__dict__.pop("_limits", None)

    def _countable(self, values: torch.Tensor) -> torch.Tensor:
        return values.abs().nan_to_num_(0.0, 0.0).masked_fill_(self.ignored, 0.0)

    @cached_property
    def _limits(self) -> tuple[torch.Tensor, torch.Tensor]:
        underflow = underflow_of(self.dtype)
        row_floor, rms_floor = (_FULL_PRECISION_FLOOR,) * 2 if self._full_precision else (_ROW_FLOOR, _RMS_FLOOR)
        size = self._countable(self.truth)
        peaks = size.amax(dim=1, keepdim=True)
        by_row = _ROW_NOISE_FACTOR * self._row_noise(peaks) + row_floor * self.eps * peaks + underflow
        rms = _RMS_NOISE_FACTOR * self._rms_noise + rms_floor * self.eps * _rms(size) + underflow
        by_row, rms = self._looseness * by_row + self._absolute, self._looseness * rms + self._absolute
        return by_row, rms if size.numel() >= _FEWEST_FOR_RMS else torch.full_like(rms, math.inf)

    def _row_noise(self, peaks: torch.Tensor) -> torch.Tensor:
        """Give each row's noise. One that mostly cancels has no scale of its own, and gets at least the usual."""
        if len(peaks) < 2:
            return self._noise
        relative = self._noise / peaks
        is_zero = relative.isnan()
        # An output's zeros are a mask, and stay strict. A gradient's may be the difference of two sums.
        usual_share, usual = _medians(torch.stack([relative, self._noise]).flatten(1), without=is_zero.view(-1))
        cancels = relative > _CANCELLING * usual_share
        cancels = cancels | is_zero if self._is_gradient else cancels
        return torch.where(cancels, torch.fmax(self._noise, usual), self._noise)

    def _deviation(self, rows: torch.Tensor) -> Deviation:
        agrees = (rows == self.truth) | (rows.isnan() & self.truth.isnan()) | self.ignored
        if not rows.numel():
            return Deviation(0.0, 0.0, "largest", 0, ~agrees)
        error = (rows - self.truth).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(agrees, 0.0)
        if self._jumps is not None:
            error = error.masked_fill(error <= 2 * self._jumps, 0.0)
        by_row, most_rms = self._limits
        # Fetched together, since each wait for a shared GPU lasts while the other workers take their turns.
        at = (error / by_row).argmax()
        figures = [at, error.take(at), by_row.take(at // rows.shape[1]), _rms(error), most_rms]
        place, largest, limit, rms, rms_limit = torch.stack(figures).tolist()
        if largest <= limit and rms * limit > largest * rms_limit:
            return Deviation(rms, rms_limit, "rms", int(error.argmax()), error > rms_limit)
        return Deviation(largest, limit, "largest", int(place), error > by_row)

    def truth_is_zero(self) -> bool:
        """Whether the truth is zero, exactly or but for what cancellation leaves in float64."""
        if not self.truth.numel():
            return True
        residue = self._noise.max() * min(1000 * torch.finfo(torch.float64).eps / self.eps, 1)
        return bool(self.truth.abs().nan_to_num(0.0, 0.0).max() <= residue)


def finite(values: torch.Tensor) -> torch.Tensor:
    """Give `isfinite`, with half of its launches."""
    return values.abs() < math.inf


def underflow_of(dtype: torch.dtype) -> float:
    """The size below which a type may lose a value. GPUs flush subnormals to zero, except in fp16."""
    limits = torch.finfo(dtype)
    return 4 * limits.smallest_normal * (limits.eps if dtype == torch.float16 else 1)


def _rms(values: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(values) / math.sqrt(max(values.numel(), 1))


def _medians(rows: torch.Tensor, without: torch.Tensor) -> torch.Tensor:
    """Give each row's, less some columns. `nanmedian` would wait for the device, or be refused as nondeterministic."""
    middle = (len(without) - 1 - without.sum()).clamp_(min=0) // 2
    return rows.masked_fill(without, math.nan).sort().values.index_select(1, middle)  # NaN comes last

"""Says how far one tensor may lie from the truth. docs/checks.md gives the rule and its reasons."""

import math
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import torch

from ...records.faults import ErrorFigure
from .observation import unpack_fp4

# A limit is a factor times the noise, plus a floor times eps times the size of the truth.
_ROW_NOISE_FACTOR = 8
_ROW_FLOOR = 2
_RMS_NOISE_FACTOR = 2
_RMS_FLOOR = 0.5
_FEWEST_ELEMENTS_FOR_RMS = 64
# Above this relative noise the problem is ill conditioned, as when a constant row is normalised.
_MOST_RELATIVE_NOISE = 0.1
# In fp32 nothing is accumulated in a wider type, and fast exp, division and square root are a few steps off.
_FULL_PRECISION_FLOOR = 32
_FULL_PRECISION_NOISE_WEIGHT = 8
# How many times the usual noise, relative to its values, marks a row as mostly cancelling.
_CANCELLATION_FACTOR = 16
# A response this far from the tangent's is a step, not a curve.
_JUMP_OVER_TANGENT = 0.75


@dataclass(frozen=True)
class Deviation:
    """The error of a tensor that is worst in proportion to its limit."""

    error: float
    limit: float
    # The flat index of the worst element, and a mask of the elements that are over their limits.
    worst_index: int
    is_off: torch.Tensor
    # The error is the whole tensor's RMS error, and not one element's.
    is_rms: bool = False

    @property
    def passes(self) -> bool:
        """Whether the error is within its limit."""
        return self.error <= self.limit


@dataclass(frozen=True, eq=False, kw_only=True)
class Tolerance(ABC):
    """The truth of one tensor, and the errors that are admitted. The `with_` methods return wider copies."""

    # The tensor holds integers, or floats so narrow that each step counts.
    is_stepped: ClassVar[bool]

    # The dtype and device that the kernel's tensor must have.
    dtype: torch.dtype
    device: torch.device
    # The truth as the reference returned it, and as a matrix.
    expected: torch.Tensor
    truth: torch.Tensor

    @property
    def shape(self) -> torch.Size:
        """The shape that the kernel's tensor must have."""
        return self.expected.shape

    @property
    def is_inexact(self) -> bool:
        """Whether the tensor holds real or complex floats."""
        return self.dtype.is_floating_point or self.dtype.is_complex

    @cached_property
    def is_finite(self) -> torch.Tensor:
        """A mask of the elements at which the exact reference result is finite."""
        return finite_mask(self.truth)

    @property
    def is_well_conditioned(self) -> bool:
        """Whether the result is stable enough under rounding for its values to be compared. By default it is."""
        return True

    def to_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Convert a tensor to a float64 or int64 matrix that can be compared with the exact reference result."""
        return to_rows(tensor, self.is_inexact)

    def is_all_finite(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor has no NaN and no infinity."""
        return bool(finite_mask(self.to_rows(tensor)).all())

    def measure_deviation(self, actual: torch.Tensor) -> Deviation:
        """Compare a tensor with the exact reference result of its shape, and return its worst error and the limit."""
        return self._measure_rows(self.to_rows(actual))

    def measure_severity(self, name: str, actual: torch.Tensor) -> dict[str, float]:
        """Return figures for how wrong the tensor `actual` is, so that two revisions' failures can be compared.

        They are the counts of wrong and of non-finite elements, and the largest and the RMS error. Each key includes
        `name`.
        """
        rows = self.to_rows(actual)
        errors = self._magnitudes((rows - self.truth).double())
        is_finite_error = finite_mask(rows - self.truth)
        if not is_finite_error.all() and self._measure_rows(torch.where(is_finite_error, rows, self.truth)).passes:
            # Only NaN and infinities are wrong. The other errors are rounding, which any edit may move by over 5%.
            errors = torch.zeros_like(errors)
        figures = {
            ErrorFigure.ELEMENTS_OFF: self._measure_rows(rows).is_off.sum(),
            ErrorFigure.NOT_FINITE: (~finite_mask(rows) & self.is_finite).sum(),
            ErrorFigure.LARGEST: errors.max() if errors.numel() else 0,
            ErrorFigure.RMS: _rms(errors),
        }
        return {label.key_for(name): min(float(figure), sys.float_info.max) for label, figure in figures.items()}

    @abstractmethod
    def with_noisy_run(self, tensor: torch.Tensor, weight: float | None = None) -> Self:
        """Return this tolerance widened to allow for `tensor`, the reference's result under imitated rounding.

        For floats, its error is multiplied by `weight`.
        """

    @abstractmethod
    def are_close(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Return whether rounding can explain the difference between two results."""

    @abstractmethod
    def is_truth_zero(self) -> bool:
        """Return whether the right result is zero everywhere."""

    @abstractmethod
    def _measure_rows(self, rows: torch.Tensor) -> Deviation:
        """Compare `rows`, a kernel's result as a matrix, with the reference's. Return its worst error and limit."""

    def _magnitudes(self, values: torch.Tensor) -> torch.Tensor:
        """Return absolute values, with zero in place of NaN and infinity."""
        return values.abs().nan_to_num(0.0, 0.0)


class _ErrorLimits(NamedTuple):
    """The largest error admitted in each row, as a column, and the largest RMS error of the whole tensor."""

    by_row: torch.Tensor
    rms: torch.Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatTolerance(Tolerance):
    """Limits for floats of 16 bits or more, on each row's largest error and on the RMS error."""

    is_stepped = False

    eps: float
    is_gradient: bool
    # The limits are multiplied by the first, and then the second is added.
    factor: float
    absolute: torch.Tensor | float
    # A mask of the elements that may hold anything, as where the yardstick overflows.
    ignored: torch.Tensor
    # The largest error that the reference's own runs have shown: in each row, and as an RMS.
    row_noise: torch.Tensor
    rms_noise: torch.Tensor
    # How far each element can move when rounding tips it over a discontinuity.
    jumps: torch.Tensor | None = None

    @classmethod
    def derive(
        cls,
        truth: torch.Tensor,
        yardstick: torch.Tensor,
        case_eps: float,
        *,
        is_gradient: bool = False,
        factor: float = 1.0,
        absolute: torch.Tensor | float = 0.0,
        ignores_non_finite_truth: bool = False,
    ) -> Self:
        """Create the error limits for a float result from the reference's own rounding error.

        That is how far `yardstick`, its result in the case's dtypes, is from `truth`, its result in float64. `case_eps`
        is the case's machine epsilon. The limits are multiplied by `factor`, and then `absolute` is added. With
        `ignores_non_finite_truth`, anything passes where `truth` is NaN or infinite.
        """
        truth_rows, yardstick_rows = to_rows(truth, is_inexact=True), to_rows(yardstick, is_inexact=True)
        is_finite = finite_mask(truth_rows)
        # Where the reference's two precisions disagree on whether there is a number at all, neither can be demanded.
        ignored = torch.where(finite_mask(yardstick_rows), truth_rows.isnan(), is_finite)
        if ignores_non_finite_truth:
            ignored |= ~is_finite
        error = _magnitudes_outside(ignored, yardstick_rows - truth_rows)
        return cls(
            dtype=yardstick.dtype,
            device=yardstick.device,
            expected=truth,
            truth=truth_rows,
            eps=max(case_eps, torch.finfo(yardstick.dtype).eps),
            is_gradient=is_gradient,
            factor=factor,
            absolute=absolute,
            ignored=ignored,
            row_noise=error.amax(dim=1, keepdim=True),
            rms_noise=_rms(error),
        )

    @property
    def is_full_precision(self) -> bool:
        """Whether the tensor is computed in float32 or wider, without TF32."""
        return self.eps <= torch.finfo(torch.float32).eps

    @property
    def largest_limit(self) -> torch.Tensor | float:
        """The largest error that any row may have."""
        return self._limits.by_row.max() if self.truth.numel() else 0.0

    @property
    def relative_noise(self) -> float:
        """The reference's largest rounding error divided by its largest value.

        Near 1, rounding alone can change the result entirely.
        """
        largest = float(self._magnitudes(self.truth).max()) if self.truth.numel() else 0.0
        return float(self.row_noise.max()) / largest if largest else 0.0

    @property
    def is_well_conditioned(self) -> bool:
        """Whether rounding alone moves the result by at most a tenth of its largest value."""
        return self.relative_noise <= _MOST_RELATIVE_NOISE

    def with_noisy_run(self, tensor: torch.Tensor, weight: float | None = None) -> Self:
        """Return this tolerance widened to allow for `tensor`, the reference's result under imitated rounding.

        The per-row and RMS estimates of rounding error are raised to at least that tensor's error times `weight`.
        """
        if tensor.shape != self.shape:
            return self
        error = (weight or self._noise_weight) * self._magnitudes(self.to_rows(tensor) - self.truth)
        return replace(
            self,
            row_noise=torch.maximum(self.row_noise, error.amax(dim=1, keepdim=True)),
            rms_noise=torch.maximum(self.rms_noise, _rms(error)),
        )

    def with_row_noise(self, truth: torch.Tensor, noisy: torch.Tensor) -> Self:
        """Return this tolerance with each row's limit widened to allow for the difference between `truth` and `noisy`.

        Those are the reference's results without and with imitated rounding. This helps a row whose measured rounding
        error was small by chance. The RMS limit needs no such help.
        """
        if not truth.shape == noisy.shape == self.shape:
            return self
        error = self._noise_weight * self._magnitudes(self.to_rows(noisy) - self.to_rows(truth))
        return replace(self, row_noise=torch.maximum(self.row_noise, error.amax(dim=1, keepdim=True)))

    def find_jumps(self, far: torch.Tensor, near: torch.Tensor, ratio: float) -> torch.Tensor | None:
        """Return how far each element moved under perturbation in rows where the reference is discontinuous, else zero.

        `far` and `near` are the reference's results with the same random perturbation, `far` with `ratio` times as
        much. A row is discontinuous if its move in `far` is not that in `near` scaled up. Return None if they are empty
        or have another shape.
        """
        if not far.shape == near.shape == self.shape or not self.truth.numel():
            return None
        moved = self.to_rows(far) - self.truth
        tangent = ratio * (self.to_rows(near) - self.truth)
        unexplained = self._magnitudes(moved - tangent)
        is_jump = (unexplained > self._limits.by_row) & (unexplained > _JUMP_OVER_TANGENT * tangent.abs())
        return self._magnitudes(moved) * is_jump.any(dim=1, keepdim=True)

    def with_jumps(self, jumps: torch.Tensor | None) -> Self:
        """Return this tolerance widened so that each element may also be off by up to twice its value in `jumps`.

        `jumps` says how far each element moves when rounding tips it over a discontinuity. None changes nothing.
        """
        if jumps is None:
            return self
        return replace(self, jumps=jumps if self.jumps is None else torch.maximum(self.jumps, jumps))

    def are_close(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Return whether two results are within twice the limit of each other."""
        if not first.shape == second.shape == self.shape:
            return first.shape == second.shape
        one, other = self.to_rows(first), self.to_rows(second)
        same = (one == other) | (one.isnan() & other.isnan()) | self.ignored
        size = torch.maximum(one.abs(), other.abs()).nan_to_num(0, 0)
        return bool((same | ((one - other).abs() <= 2 * self._limits.by_row + 4 * self.eps * size)).all())

    def is_truth_zero(self) -> bool:
        """Return whether the exact reference result is zero, or only what cancellation leaves in float64."""
        if not self.truth.numel():
            return True
        residue = self.row_noise.max() * min(1000 * torch.finfo(torch.float64).eps / self.eps, 1)
        return bool(self.truth.abs().nan_to_num(0.0, 0.0).max() <= residue)

    @property
    def _noise_weight(self) -> float:
        """The factor on errors measured under imitated rounding: 8 in float32 or wider, and 1 in lower precision."""
        return _FULL_PRECISION_NOISE_WEIGHT if self.is_full_precision else 1

    def _magnitudes(self, values: torch.Tensor) -> torch.Tensor:
        """Return absolute values, with zero in place of NaN, infinity and the ignored elements."""
        return _magnitudes_outside(self.ignored, values)

    @cached_property
    def _limits(self) -> _ErrorLimits:
        """The limits on each row's largest error and on the RMS error, from the reference's rounding error and size."""
        underflow = underflow_threshold(self.dtype)
        row_floor, rms_floor = _ROW_FLOOR, _RMS_FLOOR
        if self.is_full_precision:
            row_floor = rms_floor = _FULL_PRECISION_FLOOR
        size = self._magnitudes(self.truth)
        peaks = size.amax(dim=1, keepdim=True)
        by_row = _ROW_NOISE_FACTOR * self._adjust_row_noise(peaks) + row_floor * self.eps * peaks + underflow
        rms = _RMS_NOISE_FACTOR * self.rms_noise + rms_floor * self.eps * _rms(size) + underflow
        by_row = self.factor * by_row + self.absolute
        rms = self.factor * rms + self.absolute
        if size.numel() < _FEWEST_ELEMENTS_FOR_RMS:
            rms = torch.full_like(rms, math.inf)
        return _ErrorLimits(by_row, rms)

    def _adjust_row_noise(self, peaks: torch.Tensor) -> torch.Tensor:
        """Return each row's estimated rounding error, raised to the median row's where the row suffers cancellation.

        Such a row's error is unusually large for its values, which therefore give no scale for its limit. `peaks` holds
        each row's largest magnitude.
        """
        if len(peaks) < 2:
            return self.row_noise
        relative = self.row_noise / peaks
        is_zero = relative.isnan()
        both = torch.stack([relative, self.row_noise]).flatten(1)
        usual_relative, usual_noise = _row_medians(both, excluded_columns=is_zero.view(-1))
        cancels = relative > _CANCELLATION_FACTOR * usual_relative
        # An output's zeros are a mask, and stay strict. A gradient's may be the difference of two sums.
        if self.is_gradient:
            cancels = cancels | is_zero
        return torch.where(cancels, torch.fmax(self.row_noise, usual_noise), self.row_noise)

    def _measure_rows(self, rows: torch.Tensor) -> Deviation:
        """Compare `rows`, a kernel's result as a matrix, with the reference's, and return its worst `Deviation`.

        That holds the worst element's error or the RMS error, whichever is nearer to failing, with its limit.
        """
        agrees = (rows == self.truth) | (rows.isnan() & self.truth.isnan()) | self.ignored
        if not rows.numel():
            return Deviation(0.0, 0.0, 0, ~agrees)
        error = (rows - self.truth).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(agrees, 0.0)
        if self.jumps is not None:
            error = error.masked_fill(error <= 2 * self.jumps, 0.0)
        by_row = self._limits.by_row
        # Fetched together, since each wait for a shared GPU lasts while the other workers take their turns.
        worst = (error / by_row).argmax()
        figures = [worst, error.take(worst), by_row.take(worst // rows.shape[1]), _rms(error), self._limits.rms]
        worst_index, largest, limit, rms, rms_limit = torch.stack(figures).tolist()
        if largest <= limit and rms * limit > largest * rms_limit:
            return Deviation(rms, rms_limit, int(error.argmax()), error > rms_limit, is_rms=True)
        return Deviation(largest, limit, int(worst_index), error > by_row)


def to_rows(tensor: torch.Tensor, is_inexact: bool) -> torch.Tensor:
    """Reshape a tensor to a matrix that keeps its last axis, in float64 if `is_inexact` and else in int64."""
    tensor = unpack_fp4(tensor.detach())
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj()).flatten(max(tensor.ndim - 1, 0))
    width = tensor.shape[-1] if tensor.ndim and tensor.numel() else 1
    return tensor.to(torch.float64 if is_inexact else torch.int64).contiguous().view(-1, width)


def finite_mask(values: torch.Tensor) -> torch.Tensor:
    """Return the same mask as `torch.isfinite`, with half of its kernel launches."""
    return values.abs() < math.inf


def underflow_threshold(dtype: torch.dtype) -> float:
    """Return the size below which a dtype may lose a value. GPUs flush subnormals to zero, except in fp16."""
    limits = torch.finfo(dtype)
    return 4 * limits.smallest_normal * (limits.eps if dtype == torch.float16 else 1)


def _magnitudes_outside(ignored: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return absolute values, with zero in place of NaN, infinity and the elements that the mask `ignored` marks."""
    return values.abs().nan_to_num_(0.0, 0.0).masked_fill_(ignored, 0.0)


def _rms(values: torch.Tensor) -> torch.Tensor:
    """Return the root mean square of a tensor, which is zero if it is empty."""
    return torch.linalg.vector_norm(values) / math.sqrt(max(values.numel(), 1))


def _row_medians(rows: torch.Tensor, excluded_columns: torch.Tensor) -> torch.Tensor:
    """Return each row's median, without the columns that a mask excludes.

    `nanmedian` would wait for the device, or be refused as nondeterministic.
    """
    middle = (len(excluded_columns) - 1 - excluded_columns.sum()).clamp_(min=0) // 2
    return rows.masked_fill(excluded_columns, math.nan).sort().values.index_select(1, middle)  # NaN comes last

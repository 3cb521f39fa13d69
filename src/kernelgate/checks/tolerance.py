"""How far one tensor may lie from the truth. docs/verdicts.md gives the rule and its reasons."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

_ROW_NOISE_FACTOR, _ROW_FLOOR = 8, 2
_RMS_NOISE_FACTOR, _RMS_FLOOR = 2, 0.5
_FEWEST_FOR_RMS = 64
# In fp32 nothing is accumulated in a wider type, and fast exp, division and square root are a few steps off.
_FULL_PRECISION_FLOOR = 32
_FULL_PRECISION_NOISE_WEIGHT = 8
_WEAK_SCALE = 1.05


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


class Tolerance:
    """Built from the truth and the yardstick; each noisy run then widens it."""

    def __init__(self, truth: torch.Tensor, yardstick: torch.Tensor, case_eps: float) -> None:
        self.shape, self.dtype, self.device = yardstick.shape, yardstick.dtype, yardstick.device
        self.is_exact = not (yardstick.is_floating_point() or yardstick.is_complex())
        self.truth = self.rows(truth)
        self.eps = 0.0 if self.is_exact else max(case_eps, torch.finfo(self.dtype).eps)
        self._full_precision = self.eps <= torch.finfo(torch.float32).eps
        rows = self.rows(yardstick)
        self._finite = self.truth.isfinite()
        self.ignored = rows != self.truth if self.is_exact else self._finite & ~rows.isfinite()
        self._noise = self.truth.new_zeros(len(self.truth), 1, dtype=torch.float64)
        self._rms_noise = self._noise.new_zeros(())
        self._absorb(rows, weight=1)

    def rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """As a matrix, in the widest type of its kind."""
        tensor = tensor.detach()
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj()).flatten(max(tensor.ndim - 1, 0))
        width = tensor.shape[-1] if tensor.ndim and tensor.numel() else 1
        return tensor.to(torch.int64 if self.is_exact else torch.float64).reshape(-1, width)

    def add_noisy_run(self, tensor: torch.Tensor) -> None:
        if tensor.shape != self.shape:
            return
        if self.is_exact:
            self.ignored |= self.rows(tensor) != self.truth
        else:
            self._absorb(self.rows(tensor), _FULL_PRECISION_NOISE_WEIGHT if self._full_precision else 1)

    def deviation(self, actual: torch.Tensor) -> Deviation:
        """`actual` must have the right shape."""
        return self._deviation(self.rows(actual))

    @property
    def weakness(self) -> Literal["zeros", "scaled", "exempt"] | None:
        if self._truth_is_zero():
            return "exempt"
        if self._deviation(torch.where(self._finite, 0, self.truth)).passes:
            return "zeros"
        return "scaled" if not self.is_exact and self._deviation(self.truth * _WEAK_SCALE).passes else None

    def _absorb(self, rows: torch.Tensor, weight: float) -> None:
        if not self.is_exact:
            error = weight * self._countable(rows - self.truth)
            self._noise = torch.maximum(self._noise, error.amax(dim=1, keepdim=True))
            self._rms_noise = torch.maximum(self._rms_noise, _rms(error))
            self.__dict__.pop("_limits", None)

    def _countable(self, values: torch.Tensor) -> torch.Tensor:
        return values.abs().nan_to_num(0.0, 0.0).masked_fill(self.ignored, 0.0)

    @cached_property
    def _limits(self) -> tuple[torch.Tensor, float]:
        if self.is_exact:
            return self._noise, math.inf
        tiny = torch.finfo(self.dtype).smallest_normal
        # GPUs flush subnormals to zero, except in fp16.
        underflow = 4 * tiny * (torch.finfo(self.dtype).eps if self.dtype == torch.float16 else 1)
        row_floor, rms_floor = (_FULL_PRECISION_FLOOR,) * 2 if self._full_precision else (_ROW_FLOOR, _RMS_FLOOR)
        size = self._countable(self.truth)
        by_row = _ROW_NOISE_FACTOR * self._noise + row_floor * self.eps * size.amax(dim=1, keepdim=True) + underflow
        if size.numel() < _FEWEST_FOR_RMS:
            return by_row, math.inf
        return by_row, float(_RMS_NOISE_FACTOR * self._rms_noise + rms_floor * self.eps * _rms(size)) + underflow

    def _deviation(self, rows: torch.Tensor) -> Deviation:
        agrees = (rows == self.truth) | (rows.isnan() & self.truth.isnan()) | self.ignored
        if not rows.numel():
            return Deviation(0.0, 0.0, "largest", 0, ~agrees)
        error = (rows - self.truth).abs().double().nan_to_num(math.inf, math.inf).masked_fill(agrees, 0.0)
        by_row, rms_limit = self._limits
        worst = int((error if self.is_exact else error / by_row).argmax())
        largest, limit, rms = torch.stack(
            [error.view(-1)[worst], by_row[worst // rows.shape[1], 0], _rms(error)]
        ).tolist()
        if largest <= limit and rms * limit > largest * rms_limit:
            return Deviation(rms, rms_limit, "rms", int(error.argmax()), error > rms_limit)
        return Deviation(largest, limit, "largest", worst, error > by_row)

    def _truth_is_zero(self) -> bool:
        """Exactly, or but for what cancellation leaves in float64."""
        if not self.truth.numel() or self.is_exact:
            return not self.truth.any()
        residue = self._noise.max() * min(1000 * torch.finfo(torch.float64).eps / self.eps, 1)
        return bool(self.truth.abs().nan_to_num(0.0, 0.0).max() <= residue)


def _rms(values: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(values) / math.sqrt(max(values.numel(), 1))

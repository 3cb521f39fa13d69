"""Limits for integers and narrow floats: each element must be a step that rounding can take the reference to."""

import math

import torch

from .tolerance import Deviation, Tolerance

# Larger integers are no indices or counts, but narrow values packed into a word.
_LEAST_PACKED_WORD = 2**27
# Of a row's largest value. Where a row cancels, float32 leaves this much, and a narrow float can show it.
_RESIDUE = 32 * torch.finfo(torch.float32).eps


class Steps(Tolerance):
    """`are_picks` says that the reference sorts or selects, so that integers may be its indices."""

    is_stepped = True

    def __init__(self, truth: torch.Tensor, yardstick: torch.Tensor, are_picks: bool = False) -> None:
        super().__init__(truth, yardstick)
        if self.is_inexact and truth.dtype != self.dtype:
            self.truth = self.rows(truth.to(self.dtype))
        self._least = self._most = self.truth
        # In floats, where a run gave NaN. In integers, the bits that any run changed.
        self._moved = self.truth.isnan() if self.is_inexact else torch.zeros_like(self.truth)
        self._are_codes = self.dtype.itemsize == 1 or bool((self.truth.abs() >= _LEAST_PACKED_WORD).any())
        self._are_distinct = are_picks and not self._are_codes
        self.add_noisy_run(truth)
        self.add_noisy_run(yardstick)

    @property
    def share_in_doubt(self) -> float:
        """The share of the elements that were not the same in every run."""
        return float((self._least < self._most).double().mean().nan_to_num())

    def add_noisy_run(self, tensor: torch.Tensor, weight: float | None = None) -> None:
        if tensor.shape == self.shape:
            rows = self.rows(tensor.to(self.dtype) if self.is_inexact else tensor)
            self._least, self._most = torch.fmin(self._least, rows), torch.fmax(self._most, rows)
            self._moved = self._moved | (rows.isnan() if self.is_inexact else rows ^ self.truth)
            self._are_distinct = self._are_distinct and not _repeats(rows).any()

    def finds_alike(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        if not first.shape == second.shape == self.shape:
            return first.shape == second.shape
        one, other = self.rows(first), self.rows(second)
        same = (one == other) | (one.isnan() & other.isnan())
        return bool((same | (self._least < self._most) | (self._admits(one) & self._admits(other))).all())

    def truth_is_zero(self) -> bool:
        return not self.truth.any()

    def _admits(self, rows: torch.Tensor) -> torch.Tensor:
        if self.is_inexact:
            # A scale is a power of two that nothing cancels in.
            residue = (
                _RESIDUE * (self.dtype != torch.float8_e8m0fnu) * self._countable(self.truth).amax(1, keepdim=True)
            )
            return ((rows >= self._least - residue) & (rows <= self._most + residue)) | (rows.isnan() & self._moved)
        if self._are_codes:  # however they are packed, a value that no run moved keeps its bits
            return ((rows >= self._least) & (rows <= self._most)) | ((rows ^ self.truth) & ~self._moved == 0)
        # Among many equal values, an index can go to one that no run chose.
        is_open = (self._moved != 0) & ~_repeats(rows) if self._are_distinct else self._moved != 0
        return (rows == self.truth) | is_open

    def _deviation(self, rows: torch.Tensor) -> Deviation:
        off = ~self._admits(rows)
        if not off.any():
            return Deviation(0.0, 0.0, "largest", 0, off)
        error = (rows - self.truth).abs().double().nan_to_num(math.inf, math.inf).masked_fill(~off, -1)
        worst = int(error.argmax())
        return Deviation(max(float(error.view(-1)[worst]), math.ulp(0)), 0.0, "largest", worst, off)


def _repeats(rows: torch.Tensor) -> torch.Tensor:
    """Mark each index that its row has more than once. Negative ones are padding."""
    ordered, order = rows.sort()
    is_twin = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    marked = torch.nn.functional.pad(is_twin, (1, 0)) | torch.nn.functional.pad(is_twin, (0, 1))
    return torch.zeros_like(marked).scatter(1, order, marked)

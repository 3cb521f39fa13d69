"""Limits integers and narrow floats: each element must be a value that rounding can take the reference to."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch

from .tolerance import Deviation, Tolerance, to_rows

# Larger integers are no indices or counts, but narrow values packed into a word.
_LEAST_PACKED_WORD = 2**27
# As a share of a row's largest value. Where a row cancels, float32 leaves this much, and a narrow float can show it.
_CANCELLATION_RESIDUE = 32 * torch.finfo(torch.float32).eps


@dataclass(frozen=True, eq=False, kw_only=True)
class StepTolerance(Tolerance):
    """Limits for integers, booleans and floats of at most 8 bits, from the values in the reference's noisy runs."""

    is_stepped = True

    # The least and the greatest value of each element in any run.
    least: torch.Tensor
    greatest: torch.Tensor
    # In floats, where a run gave NaN. In integers, the bits that any run changed.
    changed: torch.Tensor
    # The integers are quantised values, which may be packed, and not indices or counts.
    are_codes: bool
    # The integers may be indices, and no run has repeated one within a row.
    are_distinct: bool

    @classmethod
    def derive(cls, truth: torch.Tensor, yardstick: torch.Tensor, may_be_indices: bool = False) -> Self:
        """Create the tolerance for an integer, boolean or 8-bit float result from two runs of the reference.

        It accepts the values of `truth`, the float64 run, and of `yardstick`, the run in the case's dtypes. For
        quantised values, it also accepts whatever lies between them. `may_be_indices` says that the integers may come
        from a top-k or sort, and so should not repeat within a row.
        """
        is_inexact = yardstick.is_floating_point() or yardstick.is_complex()
        rows = to_rows(truth.to(yardstick.dtype) if is_inexact else truth, is_inexact)
        are_codes = yardstick.dtype.itemsize == 1 or bool((rows.abs() >= _LEAST_PACKED_WORD).any())
        exact = cls(
            dtype=yardstick.dtype,
            device=yardstick.device,
            expected=truth,
            truth=rows,
            least=rows,
            greatest=rows,
            changed=rows.isnan() if is_inexact else torch.zeros_like(rows),
            are_codes=are_codes,
            are_distinct=may_be_indices and not are_codes,
        )
        return exact.with_noisy_run(truth).with_noisy_run(yardstick)

    @property
    def unstable_share(self) -> float:
        """The share of the elements that were not the same in every run of the reference."""
        return float((self.least < self.greatest).double().mean().nan_to_num())

    def with_noisy_run(self, tensor: torch.Tensor, weight: float | None = None) -> Self:
        """Return a copy that also admits the values of another run of the reference. `weight` has no effect."""
        if tensor.shape != self.shape:
            return self
        rows = self.to_rows(tensor.to(self.dtype) if self.is_inexact else tensor)
        return replace(
            self,
            least=torch.fmin(self.least, rows),
            greatest=torch.fmax(self.greatest, rows),
            changed=self.changed | (rows.isnan() if self.is_inexact else rows ^ self.truth),
            are_distinct=self.are_distinct and not _mark_duplicates(rows).any(),
        )

    def are_close(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Return whether rounding can explain every difference between two integer or 8-bit float results.

        An element may differ if it also varied between runs of the reference, or if both values are acceptable.
        """
        if not first.shape == second.shape == self.shape:
            return first.shape == second.shape
        one, other = self.to_rows(first), self.to_rows(second)
        same = (one == other) | (one.isnan() & other.isnan())
        both_admitted = self._mark_admitted(one) & self._mark_admitted(other)
        return bool((same | (self.least < self.greatest) | both_admitted).all())

    def is_truth_zero(self) -> bool:
        """Return whether every element of the exact reference result is zero."""
        return not self.truth.any()

    def _mark_admitted(self, rows: torch.Tensor) -> torch.Tensor:
        """Return a mask of the acceptable elements in `rows`, a kernel's integer or 8-bit float result as a matrix.

        An element is acceptable if it equals the reference's, or if rounding could take the reference to its value.
        """
        if self.is_inexact:
            # A scale is a power of two that nothing cancels in.
            share = 0.0 if self.dtype == torch.float8_e8m0fnu else _CANCELLATION_RESIDUE
            residue = share * self._magnitudes(self.truth).amax(1, keepdim=True)
            is_in_range = (rows >= self.least - residue) & (rows <= self.greatest + residue)
            return is_in_range | (rows.isnan() & self.changed)
        if self.are_codes:
            # However they are packed, a value that no run moved keeps its bits.
            keeps_stable_bits = ((rows ^ self.truth) & ~self.changed) == 0
            return ((rows >= self.least) & (rows <= self.greatest)) | keeps_stable_bits
        # Among many equal values, an index can go to one that no run chose.
        is_free = self.changed != 0
        if self.are_distinct:
            is_free = is_free & ~_mark_duplicates(rows)
        return (rows == self.truth) | is_free

    def _measure_rows(self, rows: torch.Tensor) -> Deviation:
        """Compare `rows`, a kernel's result as a matrix, with the reference's, and return its worst `Deviation`.

        That is the largest error among the elements that rounding cannot explain. Its limit is zero, so any of them
        fails.
        """
        is_off = ~self._mark_admitted(rows)
        if not is_off.any():
            return Deviation(0.0, 0.0, 0, is_off)
        error = (rows - self.truth).abs().double().nan_to_num(math.inf, math.inf).masked_fill(~is_off, -1)
        worst = int(error.argmax())
        return Deviation(max(float(error.view(-1)[worst]), math.ulp(0)), 0.0, worst, is_off)


def _mark_duplicates(rows: torch.Tensor) -> torch.Tensor:
    """Return a mask of the indices that their row has more than once. Negative ones are padding, and never marked."""
    ordered, order = rows.sort()
    equals_previous = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    marked = torch.nn.functional.pad(equals_previous, (1, 0)) | torch.nn.functional.pad(equals_previous, (0, 1))
    return torch.zeros_like(marked).scatter(1, order, marked)

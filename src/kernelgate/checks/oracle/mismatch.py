"""Puts the difference between a kernel's tensor and the truth into words."""

from collections.abc import Mapping

import torch

from ...records.faults import FaultKind
from .observation import Observation, is_gradient
from .tolerance import Deviation, Tolerance, finite_mask

# An error above this share of the values is a mistake in the logic, not in the precision.
_LARGEST_IMPRECISION = 0.05
_FEWEST_FOR_A_PATTERN = 8


def describe_wrong_metadata(name: str, actual: torch.Tensor, tolerance: Tolerance) -> tuple[FaultKind, str] | None:
    """Return the kind of fault and its detail if a tensor has the wrong shape, dtype or device, and else None."""
    for kind, got, wanted in (
        (FaultKind.WRONG_SHAPE, tuple(actual.shape), tuple(tolerance.shape)),
        (FaultKind.WRONG_DTYPE, actual.dtype, tolerance.dtype),
        (FaultKind.WRONG_DEVICE, actual.device, tolerance.device),
    ):
        if got != wanted:
            return kind, f"{name} has {got}, where the reference's has {wanted}"
    return None


def describe_mask(mask: torch.Tensor) -> str:
    """Say how many elements a mask marks and where, as in `6 of 2,046 elements, within [:, 1020:1023]`."""
    counted = f"{int(mask.sum()):,} of {mask.numel():,} elements"
    if not mask.ndim:
        return counted
    return f"{counted}, within [{', '.join(_describe_span(mask, axis) for axis in range(mask.ndim))}]"


def describe_non_finite(seen: Observation, tolerances: Mapping[str, Tolerance]) -> str:
    """Return a message on the first of the kernel's results `seen` with NaN or infinity where the reference has none.

    `tolerances` holds the reference's exact results by name. Return "" if there is no such result.
    """
    for name, tolerance in tolerances.items():
        actual = seen.get(name)
        if actual is None or actual.shape != tolerance.shape:
            continue
        lost = ~finite_mask(tolerance.to_rows(actual)) & tolerance.is_finite
        if count := int(lost.sum()):
            return f"{name} is NaN or infinite in {count:,} of {lost.numel():,} elements, where the reference is not"
    return ""


def classify_errors(
    name: str, actual: torch.Tensor, tolerance: Tolerance, is_off: torch.Tensor
) -> tuple[FaultKind, str]:
    """Diagnose a wrong tensor from the pattern of its errors, and return the kind of fault and a phrase to add, or "".

    `is_off` is the mask of the wrong elements. The kinds are non-finite values, lost precision, and plainly wrong
    values or gradients. The phrase is a clue such as "only where values are small".
    """
    rows, truth = tolerance.to_rows(actual), tolerance.truth
    plain_kind = FaultKind.WRONG_GRADIENT if is_gradient(name) else FaultKind.WRONG_VALUES
    if not tolerance.is_inexact:
        return plain_kind, ""
    if (is_off & (rows.isfinite() != truth.isfinite())).any():
        return FaultKind.NOT_FINITE, ""
    if tolerance.is_stepped:
        if is_off.sum() >= _FEWEST_FOR_A_PATTERN and (rows.abs() < truth.abs())[is_off].all():
            return plain_kind, "all towards zero (as from truncating in place of rounding)"
        return plain_kind, ""

    size = truth.abs().nan_to_num(0, 0)
    if size[is_off].max() < 0.01 * size.max():
        return plain_kind, "only where values are small"
    row_peaks = size.amax(dim=1, keepdim=True).expand_as(is_off)
    if (rows - truth).abs()[is_off].le(_LARGEST_IMPRECISION * row_peaks[is_off]).all():
        if dtype := _find_narrower_dtype(actual, rows):
            return FaultKind.LOST_PRECISION, f"(every value fits {dtype}, a narrower dtype than was asked for)"
        if is_off.any(dim=1).double().mean() > 0.25:
            return FaultKind.LOST_PRECISION, "(as from a low-precision accumulator, TF32 or an approximation)"
    wrong_rows = int(is_off.any(dim=1).sum())
    if wrong_rows * 4 <= len(is_off):
        return plain_kind, f"in {wrong_rows:,} of {len(is_off):,} rows"
    return plain_kind, ""


def _find_narrower_dtype(actual: torch.Tensor, rows: torch.Tensor) -> torch.dtype | None:
    """Return a 16-bit dtype that holds every value of a wider tensor exactly. `rows` is that tensor in float64."""
    if actual.numel() < _FEWEST_FOR_A_PATTERN:
        return None
    for dtype in (torch.bfloat16, torch.float16):
        if dtype.itemsize < actual.element_size() and torch.equal(rows, rows.to(dtype).double()):
            return dtype
    return None


def describe_errors(name: str, actual: torch.Tensor, tolerance: Tolerance, deviation: Deviation) -> str:
    """Say how many elements of a tensor are wrong and where, with the worst one's value, error and limit."""
    rows = tolerance.to_rows(actual)
    shape = tolerance.shape if rows.numel() == tolerance.shape.numel() else rows.shape
    got = rows.view(-1)[deviation.worst_index].item()
    wanted = tolerance.truth.view(-1)[deviation.worst_index].item()
    position = []
    if shape:
        position = [int(index) for index in torch.unravel_index(torch.tensor(deviation.worst_index), shape)]
    worst = f"worst at {position}: got {got:.9g}, expected {wanted:.9g}"
    off = describe_mask(deviation.is_off.reshape(shape))
    if deviation.is_rms:
        return (
            f"{name}: RMS error {deviation.error:.3g} is over its limit of {deviation.limit:.3g}; "
            f"off by more than that are {off}; {worst}"
        )
    if tolerance.is_stepped:
        return f"{name} is off in {off}; {worst}"
    if not_finite := int((deviation.is_off & ~rows.isfinite()).sum()):
        off += f" ({not_finite:,} NaN or infinite)"
    return f"{name} is off in {off}; {worst}, error {deviation.error:.3g}, limit {deviation.limit:.3g}"


def _describe_span(mask: torch.Tensor, axis: int) -> str:
    """Return the slice of one axis that holds all marked elements, written as `:`, `4` or `97:100`."""
    size = mask.shape[axis]
    marked = mask.movedim(axis, 0).reshape(size, -1).any(dim=1).nonzero()
    if not len(marked):
        return ":"
    first, last = int(marked[0]), int(marked[-1])
    if last - first == size - 1:
        return ":"
    return str(first) if first == last else f"{first}:{last + 1}"

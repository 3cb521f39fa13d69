"""Puts a difference between two tensors into words."""

from collections.abc import Mapping
from typing import Literal

import torch

from .observation import Observation, is_gradient
from .tolerance import Deviation, Tolerance, finite

Weakness = Literal["zeros", "scaled", "exempt"]

# An error above this share of the values is a mistake in the logic, not in the precision.
_LARGEST_IMPRECISION = 0.05
_FEWEST_FOR_A_PATTERN = 8


def of_form(name: str, actual: torch.Tensor, tolerance: Tolerance) -> tuple[str, str] | None:
    for what, got, wanted in (
        ("shape", tuple(actual.shape), tuple(tolerance.shape)),
        ("dtype", actual.dtype, tolerance.dtype),
        ("device", actual.device, tolerance.device),
    ):
        if got != wanted:
            return f"wrong {what}", f"{name} has {got}, where the reference's has {wanted}"
    return None


def of_values(name: str, actual: torch.Tensor, tolerance: Tolerance, deviation: Deviation) -> tuple[str, str]:
    """The kind of fault that the errors look like, and the figures."""
    figures = _figures(name, actual, tolerance, deviation)
    rows, truth, off = tolerance.rows(actual), tolerance.truth, deviation.off
    plain = "wrong gradient" if is_gradient(name) else "wrong values"
    if not tolerance.is_inexact:
        return plain, figures
    if (off & (rows.isfinite() != truth.isfinite())).any():
        return "NaN or infinity in the wrong places", figures
    if tolerance.is_stepped:
        truncates = off.sum() >= _FEWEST_FOR_A_PATTERN and (rows.abs() < truth.abs())[off].all()
        return f"{plain}, all towards zero (as from truncating in place of rounding)" if truncates else plain, figures
    size = truth.abs().nan_to_num(0, 0)
    if size[off].max() < 0.01 * size.max():
        return f"{plain}, only where values are small", figures
    if (rows - truth).abs()[off].le(_LARGEST_IMPRECISION * size.amax(dim=1, keepdim=True).expand_as(off)[off]).all():
        narrower = [each for each in (torch.bfloat16, torch.float16) if each.itemsize < actual.element_size()]
        for dtype in narrower if actual.numel() >= _FEWEST_FOR_A_PATTERN else []:
            if torch.equal(rows, rows.to(dtype).double()):
                return f"lost precision (every value fits {dtype}, a narrower dtype than was asked for)", figures
        if off.any(dim=1).double().mean() > 0.25:
            return "lost precision (as from a low-precision accumulator, TF32 or an approximation)", figures
    bad_rows = int(off.any(dim=1).sum())
    return f"{plain} in {bad_rows:,} of {len(off):,} rows" if bad_rows * 4 <= len(off) else plain, figures


def _figures(name: str, actual: torch.Tensor, tolerance: Tolerance, deviation: Deviation) -> str:
    rows = tolerance.rows(actual)
    shape = tolerance.shape if rows.numel() == tolerance.shape.numel() else rows.shape
    got, wanted = rows.view(-1)[deviation.worst].item(), tolerance.truth.view(-1)[deviation.worst].item()
    place = [int(index) for index in torch.unravel_index(torch.tensor(deviation.worst), shape)] if shape else []
    worst = f"worst at {place}: got {got:.9g}, expected {wanted:.9g}"
    off = count_and_place(deviation.off.reshape(shape))
    if deviation.measure == "rms":
        return (
            f"{name}: RMS error {deviation.error:.3g} is over its limit of {deviation.limit:.3g}; "
            f"off by more than that are {off}; {worst}"
        )
    if tolerance.is_stepped:
        return f"{name} is off in {off}; {worst}"
    not_finite = int((deviation.off & ~rows.isfinite()).sum())
    among = f" ({not_finite:,} NaN or infinite)" if not_finite else ""
    return f"{name} is off in {off}{among}; {worst}, error {deviation.error:.3g}, limit {deviation.limit:.3g}"


def count_and_place(marked: torch.Tensor) -> str:
    """Say how many elements are marked and where, as in `6 of 2,046 elements, within [:, 1020:1023]`."""
    counted = f"{int(marked.sum()):,} of {marked.numel():,} elements"
    spans = []
    for axis, size in enumerate(marked.shape):
        hit = marked.movedim(axis, 0).reshape(size, -1).any(dim=1).nonzero()
        first, last = (int(hit[0]), int(hit[-1])) if len(hit) else (0, size - 1)
        spans.append(":" if last - first == size - 1 else str(first) if first == last else f"{first}:{last + 1}")
    return f"{counted}, within [{', '.join(spans)}]" if spans else counted


def lost_to_nan(seen: Observation, tolerances: Mapping[str, Tolerance]) -> str:
    """Describe the first tensor that is not finite where its truth is."""
    for name, tolerance in tolerances.items():
        if (actual := seen.get(name)) is not None and actual.shape == tolerance.shape:
            lost = ~finite(tolerance.rows(actual)) & tolerance.is_finite
            if count := int(lost.sum()):
                return (
                    f"{name} is NaN or infinite in {count:,} of {lost.numel():,} elements, where the reference is not"
                )
    return ""

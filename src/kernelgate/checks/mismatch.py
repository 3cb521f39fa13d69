"""Puts a difference between two tensors into words."""

import torch

from .tolerance import Deviation, Tolerance


def form_mismatch(name: str, actual: torch.Tensor, tolerance: Tolerance) -> str | None:
    for what, got, wanted in (
        ("shape", tuple(actual.shape), tuple(tolerance.shape)),
        ("dtype", actual.dtype, tolerance.dtype),
        ("device", actual.device, tolerance.device),
    ):
        if got != wanted:
            return f"{name} has the wrong {what}: {got}, where the reference's is {wanted}"
    return None


def value_mismatch(name: str, actual: torch.Tensor, tolerance: Tolerance, deviation: Deviation) -> str:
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
    not_finite = int((deviation.off & ~rows.isfinite()).sum())
    among = f" ({not_finite:,} NaN or infinite)" if not_finite else ""
    return f"{name} is off in {off}{among}; {worst}, error {deviation.error:.3g}, limit {deviation.limit:.3g}"


def count_and_place(marked: torch.Tensor) -> str:
    """Such as `6 of 2,046 elements, within [:, 1020:1023]`."""
    counted = f"{int(marked.sum()):,} of {marked.numel():,} elements"
    spans = []
    for axis, size in enumerate(marked.shape):
        hit = marked.movedim(axis, 0).reshape(size, -1).any(dim=1).nonzero()
        first, last = (int(hit[0]), int(hit[-1])) if len(hit) else (0, size - 1)
        spans.append(":" if last - first == size - 1 else str(first) if first == last else f"{first}:{last + 1}")
    return f"{counted}, within [{', '.join(spans)}]" if spans else counted

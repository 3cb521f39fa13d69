"""Finds where a test's steps put a tensor's elements, by replaying those steps on probe tensors.

So a test's own helpers, and libraries such as einops, are understood as well as torch's operations. It all happens on
the CPU: on a GPU, a probe value that a step takes for an index would end the process.
"""

from collections.abc import Collection
from contextlib import suppress

import torch

from .tape import TapeValue

# float32 holds every whole number up to this.
_MAX_PROBED_ELEMENTS = 1 << 24


def can_probe(value: TapeValue) -> bool:
    """Return whether a recorded tensor's elements can be traced through operations by filling it with 1, 2, 3, ...

    It must not be empty, or have more elements than float32 can number exactly.
    """
    return 0 < value.shape.numel() <= _MAX_PROBED_ELEMENTS


class IndexTracer:
    """Traces the elements of `source` through a test's steps. Their path must not depend on any `varied` value."""

    def __init__(self, source: TapeValue, varied: Collection[TapeValue] = ()) -> None:
        self._numbers, self._noise = _make_probes(source)
        self._numbers_replayer = _CpuReplayer({source: self._numbers.view(source.shape)}, varied)
        self._noise_replayer = _CpuReplayer({source: self._noise.view(source.shape)}, varied)

    def find_source_indices(self, value: TapeValue) -> torch.Tensor | None:
        """Return, for each element of a value, the flat index of the source element that it holds, or -1 for a zero.

        Return None unless the value is only a rearrangement, slice or masking of the source.
        """
        numbers = self._numbers_replayer.compute_flat(value)
        if numbers is None:
            return None
        noise = self._noise_replayer.compute_flat(value)
        if noise is None:
            return None
        indices = (numbers.nan_to_num(0, 0, 0).long() - 1).clamp(-1, len(self._numbers) - 1)
        is_from_source = numbers != 0
        taken = indices[is_from_source]
        # Steps such as sorting or `abs` keep the numbers as they are, but not the noise.
        for computed, probe in ((numbers, self._numbers), (noise, self._noise)):
            if not _allclose(computed[is_from_source], probe[taken], rtol=0):
                return None
        return indices


def is_elementwise_scaling(before: TapeValue, after: TapeValue) -> bool:
    """Return whether each element of `after` is the same element of `before`, times a factor that is not zero."""
    if before.shape != after.shape or not can_probe(before):
        return False
    _, noise = _make_probes(before)
    factors = _CpuReplayer({before: torch.ones_like(noise).view(before.shape)}).compute_flat(after)
    scaled = _CpuReplayer({before: noise.view(before.shape)}).compute_flat(after)
    if factors is None or scaled is None or not factors.all():
        return False
    return _allclose(scaled, factors * noise, rtol=0.01)


def recompute_flat(value: TapeValue) -> torch.Tensor | None:
    """Recompute a tensor recorded in a test, by repeating the operations that made it, and return it flattened.

    Return None if they cannot be repeated, as when one launches a kernel.
    """
    flat = _CpuReplayer({}).compute_flat(value)
    return None if flat is None else flat.to(value.device, value.dtype, copy=True)


def _make_probes(like: TapeValue) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two flat tensors with as many elements as `like`, for tracing where operations move its elements.

    The first holds 1, 2, 3 and so on. The second is noise, which exposes operations that change values: it is in no
    order, has both signs and one NaN, and is exact in any 16-bit float.
    """
    numbers = torch.arange(1, like.shape.numel() + 1, dtype=torch.float64, device="cpu")
    noise = (numbers * 97 % 251 - 125).masked_fill(numbers == 2, torch.nan)
    return numbers, noise


def _allclose(actual: torch.Tensor, expected: torch.Tensor, rtol: float) -> bool:
    """Return whether two tensors agree within a relative tolerance, with NaN equal to NaN."""
    return torch.allclose(actual, expected, rtol=rtol, atol=0, equal_nan=True)


class _NotReplayable(Exception):
    """A value depends on a kernel, on a forbidden value, or on a write that the tape did not see."""


class _CpuReplayer:
    """Recomputes a test's values on the CPU, with `probes` in the place of some, and without any `forbidden` one."""

    def __init__(self, probes: dict[TapeValue, torch.Tensor], forbidden: Collection[TapeValue] = ()) -> None:
        self._tensors = dict(probes)
        self._forbidden = forbidden
        self._probe_dtypes = {value.dtype: probe.dtype for value, probe in probes.items()}

    def compute_flat(self, value: TapeValue) -> torch.Tensor | None:
        """Recompute a tensor recorded in a test on the CPU, and return it flattened, as float64.

        Return None if the operations that made it cannot be repeated, or raise on the stand-in tensors that they are
        given.
        """
        with suppress(Exception), torch.no_grad(), torch.device("cpu"):
            return self._compute(value).double().reshape(value.shape.numel())
        return None

    def _compute(self, value: TapeValue) -> torch.Tensor:
        """Recompute a tensor recorded in a test on the CPU, by recursively repeating the operations that made it.

        Results are cached. Raise `_NotReplayable` if it depends on a kernel, a forbidden tensor or an unrecorded write.
        """
        if value in self._tensors:
            return self._tensors[value]
        step = value.step
        if value.origin in self._forbidden or value.was_mutated_via_alias or (step and step.launches_kernels):
            raise _NotReplayable
        may_hold_probe = self._probe_dtypes and (value.depends_on_kernel or value.dtype.is_floating_point)
        if value.constant is not None:
            tensor = value.constant.cpu()
        elif may_hold_probe and value.origin is not value:  # a cast is skipped, as it would round the numbers
            tensor = self._compute(value.origin).reshape(value.shape)
        else:
            assert step  # only a constant has none
            inputs = {operand: self._compute(operand) for operand in step.inputs.values()}
            if step.mutates_inputs:
                inputs = {operand: original.clone() for operand, original in inputs.items()}
            tensor = step.replay(inputs, self._probe_dtypes)[value.output_key].cpu()
        self._tensors[value] = tensor
        return tensor

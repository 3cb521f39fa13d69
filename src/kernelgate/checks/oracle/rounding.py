"""Defines dispatch modes that imitate, in float64, the rounding that a sound kernel may do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .operations import (
    ReferenceMode,
    WeakStorageSet,
    find_float_tensors,
    is_arithmetic,
    is_eight_bit_float,
    is_view,
    operation_name,
)

_GIVE_WHOLE_NUMBERS = ("floor", "ceil", "round", "trunc")
_KEEP_WHOLE_NUMBERS = ("add", "sub", "rsub", "neg", "clamp", "clamp_min", "clamp_max", "_to_copy", "clone", "where")
_POWERS = ("exp2", "pow")
_EXACT_ON_WHOLE_NUMBERS = (*_KEEP_WHOLE_NUMBERS, *_POWERS)
# The position of the first of each matrix product's two factors, among its arguments.
_FIRST_FACTOR_POSITIONS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
# The positions of all factors of each operation that tensor cores may do.
_FACTOR_POSITIONS = {
    **{name: (first, first + 1) for name, first in _FIRST_FACTOR_POSITIONS.items()},
    "convolution": (0, 1),
    "convolution_backward": (0, 1, 2),
}
# The position of each sum's terms, or of one factor of them.
_TERM_POSITIONS = _FIRST_FACTOR_POSITIONS | dict.fromkeys(
    ("sum", "nansum", "mean", "cumsum", "dot", "mv", "convolution"), 0
)
# Ada's and Hopper's tensor cores keep 14 bits of each fp8 product, counted from the top of the running sum.
_FP8_ACCUMULATOR_STEP = 2.0**-14
# TF32 has 11 significant bits.
_TF32_STEP = 2.0**-11
# The fractional part of a mantissa times this serves as a hash of the mantissa.
_HASH_MULTIPLIER = 1e9


class RoundingNoise(ReferenceMode):
    """Multiplies every arithmetic result by 1 + U(±eps/2). Exponents and codes, which are whole numbers, are spared."""

    def __init__(self, eps: float, generator: torch.Generator, keeps_ties: bool = False) -> None:
        super().__init__()
        self.jitter = Jitter(eps, generator, keeps_ties)
        self._whole_numbers = WeakStorageSet()

    def run_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a torch operation, and add a small random relative error to its float results to imitate rounding.

        Operations that round nothing, such as copies or the addition of whole numbers, are left exact.
        """
        name = operation_name(func)
        is_exact = name in _EXACT_ON_WHOLE_NUMBERS and all(map(self._is_whole_number, args))
        result = func(*args, **kwargs)
        if is_view(func):
            return result
        tensors = find_float_tensors(result)
        if name in _GIVE_WHOLE_NUMBERS or (is_exact and name not in _POWERS):
            self._whole_numbers.add(tensors)
        else:
            self._whole_numbers.discard(tensors)
        if is_arithmetic(func) and not is_exact:
            for tensor in tensors:
                is_on_the_device = tensor.device == self.jitter.generator.device
                if is_on_the_device and tensor.element_size() > 1 and 0 not in tensor.stride():
                    self.jitter.apply_(tensor)
        return result

    def _is_whole_number(self, argument: Any) -> bool:
        """Return whether every float in an operation's argument is known to be a whole number."""
        if isinstance(argument, float):
            return argument.is_integer()
        return all(tensor in self._whole_numbers for tensor in find_float_tensors(argument))


class SummationNoise(ReferenceMode):
    """Perturbs the terms of each sum, since a sum rounds at the size of its terms, however far they cancel."""

    def __init__(self, eps: float, seed: int) -> None:
        super().__init__()
        self._eps = eps
        self._seed = seed
        self.has_met_a_sum = False

    def run_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a torch operation. If it is a sum or matrix product, first add noise to its terms to imitate rounding.

        The noise goes on a copy, and only on floats of 32 bits or more.
        """
        position = _TERM_POSITIONS.get(func.overloadpacket.__name__)
        if position is None:
            return func(*args, **kwargs)
        terms = args[position]
        if not find_float_tensors(terms) or terms.element_size() < 4:
            return func(*args, **kwargs)
        self.has_met_a_sum = True
        jitter = Jitter(self._eps, torch.Generator(terms.device).manual_seed(self._seed))
        return func(*args[:position], jitter.apply_(terms.clone()), *args[position + 1 :], **kwargs)


class Tf32Truncation(ReferenceMode):
    """Truncates the factors of each matrix product and convolution to TF32, as Triton's `tl.dot` does.

    Every such error points towards zero, so in a chain of products they add up where random ones would partly cancel.
    """

    def run_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a torch operation. A matrix product or a convolution gets truncated copies of its factors."""
        arguments = list(args)
        for position in _FACTOR_POSITIONS.get(operation_name(func), ()):
            factor = args[position]
            if find_float_tensors(factor) and factor.dtype in (torch.float32, torch.float64):
                arguments[position] = _truncate_to_tf32(factor)
        return func(*arguments, **kwargs)


class Fp8AccumulationNoise(ReferenceMode):
    """Adds the error of fp8 tensor cores, times `scale`, to each product of two matrices that come from 8-bit floats.

    Those cores cut every term short, towards zero. The errors cancel as far as the terms' signs do.
    """

    def __init__(self, scale: float, generator: torch.Generator) -> None:
        super().__init__()
        self._scale = scale
        self._generator = generator
        self.from_fp8 = WeakStorageSet()
        self.has_met_a_product = False

    def run_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a torch operation, and if it multiplies two fp8 matrices, add random error like that of fp8 tensor cores.

        For other operations, note which results derive from fp8 values, so that later products of those count too.
        """
        result = func(*args, **kwargs)
        position = _FIRST_FACTOR_POSITIONS.get(operation_name(func))
        if position is None:
            if any(map(self._is_from_fp8, find_float_tensors(args))):
                self.from_fp8.add(find_float_tensors(result))
            return result
        left, right = args[position : position + 2]
        if self._is_from_fp8(left) and self._is_from_fp8(right):
            self.has_met_a_product = True
            result += self._draw_error(left.double(), right.double()).to(result.dtype)
        return result

    def _is_from_fp8(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor holds 8-bit floats, or was computed from some with no matrix product between."""
        return is_eight_bit_float(tensor.dtype) or tensor in self.from_fp8

    def _draw_error(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """Return a random error for `left @ right`, as large as the short accumulator of fp8 tensor cores can make."""
        size = torch.maximum((left @ right).abs(), (left.square() @ right.square()).sqrt())
        steps = ((left.sign() @ right.sign()).abs() + math.sqrt(left.shape[-1])) / 2
        uniform = torch.empty_like(size).uniform_(-1, 1, generator=self._generator)
        return self._scale * _FP8_ACCUMULATOR_STEP * size * steps * uniform


@dataclass(frozen=True)
class Jitter:
    """Random relative errors of up to eps/2. With `keeps_ties`, equal values move alike, as they do when rounded."""

    eps: float
    generator: torch.Generator
    keeps_ties: bool = False

    def apply_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Multiply each element of a tensor by 1 + U(±eps/2) in place, and return the tensor."""
        shape = () if self.keeps_ties else tensor.shape
        factor = torch.empty(shape, dtype=torch.float64, device=self.generator.device)
        factor = factor.uniform_(1 - self.eps / 2, 1 + self.eps / 2, generator=self.generator).to(tensor.device)
        if self.keeps_ties:
            mantissa = tensor.abs().double().nan_to_num(1, 1).frexp().mantissa
            factor = 1 + self.eps * ((mantissa * factor * _HASH_MULTIPLIER).frac() - 0.5)
        return tensor.mul_(factor)


def _truncate_to_tf32(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's values cut towards zero to TF32's digits. Zeros, infinities and NaN stay as they are."""
    mantissa = tensor.frexp().mantissa
    truncated = (mantissa / _TF32_STEP).trunc() * _TF32_STEP
    return tensor * (truncated / mantissa).nan_to_num(1.0)

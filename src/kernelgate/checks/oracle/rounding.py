"""Dispatch modes that imitate, in float64, the rounding that a sound kernel may do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .operations import Marks, Mode, inexact_tensors, is_arithmetic, is_eight_bits, is_view, name_of

_GIVE_WHOLE_NUMBERS = ("floor", "ceil", "round", "trunc")
_KEEP_WHOLE_NUMBERS = ("add", "sub", "rsub", "neg", "clamp", "clamp_min", "clamp_max", "_to_copy", "clone", "where")
_SCRAMBLE = 1e9
_POWERS = ("exp2", "pow")
# Where each operation has its two factors.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
# Where each has its terms, or one factor of them.
_SUMS = _PRODUCTS | dict.fromkeys(("sum", "nansum", "mean", "cumsum", "dot", "mv", "convolution"), 0)
# Ada's and Hopper's tensor cores keep 14 bits of each fp8 product, counted from the top of the running sum.
_FP8_ACCUMULATOR_STEP = 2.0**-14


class RoundingNoise(Mode):
    """Multiplies every arithmetic result by 1 + U(±eps/2). Exponents and codes, which are whole numbers, are spared."""

    def __init__(self, eps: float, generator: torch.Generator, keeps_ties: bool = False) -> None:
        super().__init__()
        self.jitter, self._whole = Jitter(eps, generator, keeps_ties), Marks()

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        is_exact = name in (*_KEEP_WHOLE_NUMBERS, *_POWERS) and all(map(self._is_whole, args))
        result = func(*args, **kwargs)
        if is_view(func):
            return result
        tensors = inexact_tensors(result)
        self._whole.set(tensors, name in _GIVE_WHOLE_NUMBERS or (is_exact and name not in _POWERS))
        for tensor in tensors if is_arithmetic(func) and not is_exact else []:
            if tensor.device == self.jitter.generator.device and tensor.element_size() > 1 and 0 not in tensor.stride():
                self.jitter.move(tensor)
        return result

    def _is_whole(self, value: Any) -> bool:
        if isinstance(value, float):
            return value.is_integer()
        return all(tensor in self._whole for tensor in inexact_tensors(value))


class SummingNoise(Mode):
    """Moves the terms of each sum. It rounds at their size, however far they cancel."""

    def __init__(self, eps: float, seed: int) -> None:
        super().__init__()
        self._eps, self._seed = eps, seed
        self.applies = False

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        at = _SUMS.get(func.overloadpacket.__name__)
        if at is None or not inexact_tensors(terms := args[at]) or terms.element_size() < 4:
            return func(*args, **kwargs)
        self.applies = True
        moved = Jitter(self._eps, torch.Generator(terms.device).manual_seed(self._seed)).move(terms.clone())
        return func(*args[:at], moved, *args[at + 1 :], **kwargs)


class Fp8Accumulation(Mode):
    """Adds the error of fp8 tensor cores to each matrix product whose two factors both come from 8-bit floats.

    They cut every term short, towards zero. The errors cancel as far as the terms' signs do.
    """

    def __init__(self, reach: float, generator: torch.Generator) -> None:
        super().__init__()
        self._reach, self._generator = reach, generator
        self.from_fp8 = Marks()
        self.applies = False

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if (at := _PRODUCTS.get(name_of(func))) is None:
            if any(map(self._is_from_fp8, inexact_tensors(args))):
                self.from_fp8.set(inexact_tensors(result))
        elif all(map(self._is_from_fp8, args[at : at + 2])):
            self.applies = True
            result += self._error_of(*(each.double() for each in args[at : at + 2])).to(result.dtype)
        return result

    def _is_from_fp8(self, tensor: torch.Tensor) -> bool:
        return is_eight_bits(tensor.dtype) or tensor in self.from_fp8

    def _error_of(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        size = torch.maximum((left @ right).abs(), (left.square() @ right.square()).sqrt())
        steps = ((left.sign() @ right.sign()).abs() + math.sqrt(left.shape[-1])) / 2
        chance = torch.empty_like(size).uniform_(-1, 1, generator=self._generator)
        return self._reach * _FP8_ACCUMULATOR_STEP * size * steps * chance


@dataclass(frozen=True)
class Jitter:
    """Multiplies values by 1 + U(±eps/2). With `keeps_ties`, equal values move alike, as they do when rounded."""

    eps: float
    generator: torch.Generator
    keeps_ties: bool = False

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        shape = () if self.keeps_ties else tensor.shape
        factor = torch.empty(shape, dtype=torch.float64, device=self.generator.device)
        factor = factor.uniform_(1 - self.eps / 2, 1 + self.eps / 2, generator=self.generator).to(tensor.device)
        if self.keeps_ties:
            mantissa = tensor.abs().double().nan_to_num(1, 1).frexp().mantissa
            factor = 1 + self.eps * ((mantissa * factor * _SCRAMBLE).frac() - 0.5)
        return tensor.mul_(factor)

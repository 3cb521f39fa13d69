"""Records how a test computes its tensors from one another, and which pairs of them it compares.

A step is a torch operation in the test's own code, or a whole call of another function.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ....harness.nested import leaves, map_leaves

# These keep the values and their order.
_COPIES = re.compile(
    r"clone|detach|data|contiguous|to|type|type_as|float|double|half|bfloat16|long|int|cpu|cuda|numpy"
    r"|view|view_as|reshape|reshape_as|flatten|unflatten|squeeze|unsqueeze"
)
# torch's and NumPy's own ways to set two tensors side by side. Any other step counts if its two are about equal.
_TESTS_CLOSENESS = ("allclose", "assert_close", "assert_allclose", "equal")
_COMPARES = (*_TESTS_CLOSENESS, "isclose", "eq", "ne", "sub", "subtract", "rsub", "dist")
_DRAWS = re.compile(r"rand|^(trunc_)?normal_?$|uniform|bernoulli|multinomial|exponential")
_FILLS = ("zeros", "ones", "empty", "full")
# As a share of their norm: tensors that are compared outright, and those that only meet in some step.
_CLOSE_WITHIN, _EQUAL_WITHIN = 0.25, 0.02
_READS_OUT = ("item", "tolist", "__float__")
# A function that takes more steps is in a loop, whose tensors are no operator's inputs and are not worth a digest.
_CAREFUL_STEPS, _SAMPLED_VALUES = 300, 1024


class Digest(NamedTuple):
    # Of the values, whatever their shape and type; and of all the bits.
    sample: tuple[int, int]
    bits: int


class Value:
    """A tensor as it was at one moment. Without a step, it is taken as given, and kept."""

    def __init__(self, tensor: torch.Tensor, step: "Step | None" = None, place: int | str = 0) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.needs_grad = tensor.requires_grad
        self.is_parameter = isinstance(tensor, torch.nn.Parameter)
        # A number is a place among the step's results. A name is that of an argument which the step wrote.
        self.step, self.place = step, place
        self.kept = None if step else tensor
        # The value that this one is a copy of.
        self.origin = self
        self.is_from_a_kernel: bool = bool(
            step and (step.launches or any(it.is_from_a_kernel for it in step.inputs.values()))
        )
        self.version = _version(tensor)
        self.digest: Digest | None = None
        # It changed through another tensor, so it may depend on anything.
        self.is_unexplained = False


class Step:
    _count = itertools.count()

    def __init__(self, identity: Any, name: str, function: Callable[..., Any], arguments: Any) -> None:
        """`arguments` are (args, kwargs), with a value in the place of each tensor."""
        self.index = next(self._count)
        self.identity, self.name, self.function, self.arguments = identity, name, function, arguments
        self.inputs = {name: leaf for name, leaf in leaves(arguments, "") if isinstance(leaf, Value)}
        self.launches = self.writes = False

    @property
    def is_a_copy(self) -> bool:
        return bool(self.inputs and _COPIES.fullmatch(self.name))

    def replay(self, made: Mapping[Value, Any], dtypes: Mapping[torch.dtype, torch.dtype]) -> dict[int | str, Any]:
        """Take the step again with other tensors and types. Give its results and its arguments, by place."""

        def filled(_: str, leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return made[leaf]
            return dtypes.get(leaf, leaf) if type(leaf) is torch.dtype else leaf

        args, kwargs = arguments = map_leaves(filled, self.arguments, "")
        returned = [leaf for _, leaf in leaves(self.function(*args, **kwargs), "")]
        return {**dict(enumerate(returned)), **dict(leaves(arguments, ""))}


class Comparison(NamedTuple):
    first: Value
    second: Value
    # The two are about equal, or the test is content with them.
    agrees: bool
    # The step is known to compare, or has raised an AssertionError.
    is_explicit: bool


class Tape(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.comparisons: list[Comparison] = []
        # Floats that the test took out as Python numbers, which a replay would not work out again.
        self.read_out: list[Step] = []
        # The test has failed, so that tensors which are far apart may have been meant to be equal.
        self.has_failed = False
        self._values: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._is_paused, self._steps = False, 0

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        step = self.begin(func, name, func, args, kwargs)
        with self.paused():
            result = func(*args, **kwargs)
        self.end(step, args, kwargs, result, is_primitive=True)
        self.note_comparison(step, args, kwargs, result)
        return result

    @property
    def is_recording(self) -> bool:
        return not self._is_paused

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    @contextmanager
    def in_a_function(self) -> Iterator[None]:
        before, self._steps = self._steps, 0
        try:
            yield
        finally:
            self._steps = before

    def begin(self, identity: Any, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Step:
        self._steps += 1
        with torch._C.DisableTorchFunction():
            return Step(identity, name, function, map_leaves(self._value_of, (tuple(args), kwargs), ""))

    def end(self, step: Step, args: Sequence[Any], kwargs: Any, result: Any, is_primitive: bool = False) -> None:
        """Give values to what a step wrote and returned."""
        with torch._C.DisableTorchFunction():
            given = {name: it for name, it in leaves((tuple(args), kwargs), "") if name in step.inputs}
            is_given = _DRAWS.search(step.name) or not (step.inputs or (is_primitive and step.name in _FILLS))
            maker = None if is_given and not step.launches else step
            for name, tensor in given.items():
                if isinstance(tensor, torch.Tensor) and self._has_changed(step.inputs[name], tensor, not is_primitive):
                    self._values[tensor] = value = Value(tensor, maker, name)
                    step.writes = True
                    if is_primitive and step.name == "copy_":
                        _note_copy(value, list(step.inputs.values())[-1])
            is_a_copy = is_primitive and step.is_a_copy
            for place, (_, leaf) in enumerate(leaves(result, "")):
                if isinstance(leaf, torch.Tensor) and not any(leaf is each for each in given.values()):
                    self._values[leaf] = value = Value(leaf, maker, place)
                    if is_a_copy:
                        _note_copy(value, next(iter(step.inputs.values())))
                elif isinstance(leaf, np.ndarray) and is_a_copy:
                    self._values[leaf] = next(iter(step.inputs.values()))
            if step.name in _READS_OUT and any(it.dtype.is_floating_point for it in step.inputs.values()):
                self.read_out.append(step)

    def note_comparison(self, step: Step, args: Sequence[Any], kwargs: Any, result: Any) -> bool:
        """Note a step that sets what a kernel gave beside another tensor, and say whether it does."""
        values = list(step.inputs.values())
        if len(values) < 2 or step.launches or not any(value.is_from_a_kernel for value in values):
            return False
        tensors = [leaf for name, leaf in leaves((tuple(args), kwargs), "") if name in step.inputs]
        is_explicit = step.name.strip("_") in _COMPARES or isinstance(result, AssertionError)
        is_content = step.name in _TESTS_CLOSENESS and (result is None or result is True)
        distance = len(values) // 2 if len(values) % 2 == 0 else 1  # two tuples of results are compared in order
        with torch._C.DisableTorchFunction():
            for at in range(distance):
                one, other = (torch.as_tensor(tensors[index]) for index in (at, at + distance))
                if is_explicit or (one.numel(), one.is_floating_point()) == (other.numel(), other.is_floating_point()):
                    agrees = is_content or are_close(one, other, _CLOSE_WITHIN if is_explicit else _EQUAL_WITHIN)
                    self.comparisons.append(Comparison(values[at], values[at + distance], agrees, is_explicit))
        return True

    @property
    def meant_comparisons(self) -> list[Comparison]:
        """The pairs that the test may have meant to be equal, the likeliest first."""
        has_failed_by_its_own_measure = self.has_failed and not any(pair.is_explicit for pair in self.comparisons)
        meant = [pair for pair in self.comparisons if pair.is_explicit or pair.agrees or has_failed_by_its_own_measure]
        return sorted(meant, key=lambda pair: (not pair.is_explicit, not pair.agrees))

    def is_looked_at(self, value: Value) -> bool:
        """Whether a value, or anything that was worked out from it, is compared with another tensor."""
        pending = [side for pair in self.meant_comparisons for side in (pair.first, pair.second)]
        pending += [operand for step in self.read_out for operand in step.inputs.values()]
        seen: set[Value] = set()
        while pending and value not in seen:
            ancestor = pending.pop()
            if ancestor not in seen:
                seen.add(ancestor)
                pending += ancestor.step.inputs.values() if ancestor.step else ()
        return value in seen

    def value_now(self, tensor: torch.Tensor) -> Value | None:
        value: Value | None = self._values.get(tensor)
        return value

    def _value_of(self, _: str, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return self._values.get(leaf, leaf)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        known, is_careful = self.value_now(leaf), self._steps <= _CAREFUL_STEPS
        # A write through `.data`, as to a module's weight, leaves the version as it is.
        if not known or self._has_changed(known, leaf, is_careful and isinstance(leaf, torch.nn.Parameter)):
            self._values[leaf] = value = Value(leaf)
            value.is_unexplained = known is not None and not isinstance(leaf, torch.nn.Parameter)
        value = self._values[leaf]
        value.needs_grad = leaf.requires_grad
        if is_careful and not value.digest:
            value.digest = _digest(leaf)
        return value

    def _has_changed(self, value: Value, tensor: torch.Tensor, compares_digests: bool) -> bool:
        """Whether a tensor changed since it was recorded. A kernel's writes show only if it `compares_digests`."""
        if (value.version, value.shape, value.dtype) != (_version(tensor), tensor.shape, tensor.dtype):
            return True
        return compares_digests and value.digest is not None and value.digest != _digest(tensor)


def are_close(first: torch.Tensor, second: torch.Tensor, within: float = _CLOSE_WITHIN) -> bool:
    """Whether two tensors are meant to be the same, going by the norms of their first million values."""
    if first.numel() != second.numel() or not all(map(_holds_plain_values, (first, second))):
        return False
    one, other = (it.detach().reshape(-1)[: 1 << 20].to(first.device) for it in (first, second))
    one, other = ((it.abs() if it.is_complex() else it).double().nan_to_num(0, 0, 0) for it in (one, other))
    return bool((one - other).norm() <= within * torch.maximum(one.norm(), other.norm()))


def _holds_plain_values(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _note_copy(value: Value, source: Value) -> None:
    if value.shape.numel() == source.shape.numel() and value.dtype.is_floating_point == source.dtype.is_floating_point:
        value.origin = source.origin


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _digest(tensor: torch.Tensor) -> Digest | None:
    with suppress(RuntimeError, TypeError, KeyError):  # a sparse or a packed tensor, for one, has none
        flat = tensor.detach().reshape(-1).contiguous()
        some = flat[:: max(len(flat) // _SAMPLED_VALUES, 1) | 1]
        some = torch.view_as_real(some) if some.is_complex() else some
        words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
        return Digest((len(flat), hash(some.cpu().double().numpy().tobytes())), int(words.sum(dtype=torch.int32)))
    return None

"""Records how a test computes its tensors from one another, and which pairs of them it compares.

A step is a torch operation in the test's own code, or a whole call of another function.

A step that takes a kernel's result and another tensor is an explicit comparison in three cases:

- It is torch's own subtraction, distance or test of equality.
- It has exactly the name of a closeness test of torch or NumPy, as libraries' own versions of `assert_close` do.
- It raises an AssertionError.

Any other such step, like a project's error measure, counts only by what happens, whatever it is called: if the two
tensors are about equal, or if the test fails and has no explicit comparison.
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
from ....harness.torch_internals import torch_function_disabled, version_counter

# These torch operations keep a tensor's values and their order.
_COPY_OPS = re.compile(
    r"clone|detach|data|contiguous|to|type|type_as|float|double|half|bfloat16|long|int|cpu|cuda|numpy"
    r"|view|view_as|reshape|reshape_as|flatten|unflatten|squeeze|unsqueeze"
)
# torch's and NumPy's tests of whether two whole tensors are close.
_CLOSENESS_TESTS = ("allclose", "assert_close", "assert_allclose", "equal")
# torch operations that measure how two tensors differ.
_DIFFERENCE_OPS = ("eq", "ne", "sub", "subtract", "rsub", "dist")
# torch's functions that draw a sample from a distribution, without the underscore of their in-place forms.
# Dropout and attention may draw numbers too, but they compute with their inputs, so they are replayed.
_SAMPLING_OPS = (
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "random"),
    *("bernoulli", "binomial", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "poisson"),
    *("uniform", "trunc_normal", "kaiming_normal", "kaiming_uniform", "xavier_normal", "xavier_uniform", "orthogonal"),
)
_FILL_OPS = ("zeros", "ones", "empty", "full")
_SCALAR_READ_OPS = ("item", "tolist", "__float__")
# How far two tensors may differ and still agree, relative to their norm: in an explicit comparison, and elsewhere.
_EXPLICIT_TOLERANCE = 0.25
_IMPLICIT_TOLERANCE = 0.02
# A function that takes more steps is in a loop, whose tensors are no operator's inputs and are not worth a digest.
_MAX_DIGESTED_STEPS = 300
_DIGEST_SAMPLES = 1024


class TensorDigest(NamedTuple):
    """A cheap fingerprint of a tensor's contents."""

    # The number of elements and a hash of some of their values. It depends on neither the shape nor the dtype.
    sample: tuple[int, int]
    # A sum over all the bits.
    checksum: int


class TapeValue:
    """A tensor as it was at one moment of a test: the output of a step, or without a step, a constant."""

    def __init__(self, tensor: torch.Tensor, step: "TapeStep | None" = None, output_key: int | str = 0) -> None:
        """Record a tensor's metadata. The tensor itself is retained only if no step can compute it again."""
        self.shape = tensor.shape
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.requires_grad = tensor.requires_grad
        self.is_parameter = isinstance(tensor, torch.nn.Parameter)
        self.step = step
        # An index among the step's results, or the name of an argument that the step wrote in place.
        self.output_key = output_key
        self.constant = None if step else tensor
        # The first value in the chain of copies, casts and reshapes that led to this one.
        self.origin = self
        self.depends_on_kernel: bool = bool(step and (step.launches_kernels or step.reads_kernel_result))
        self.version = version_counter(tensor)
        self.digest: TensorDigest | None = None
        # The tensor changed through another that shares its memory, so it may depend on anything.
        self.was_mutated_via_alias = False


class TapeStep:
    """One recorded call: a torch operation, or a whole call of another function."""

    _counter = itertools.count()

    def __init__(
        self, identity: Any, name: str, function: Callable[..., Any], arguments: Any, is_torch_op: bool
    ) -> None:
        """Store a call. `arguments` are (args, kwargs), with a `TapeValue` in the place of each tensor."""
        self.index = next(self._counter)
        self.identity = identity
        self.name = name
        self.function = function
        self.arguments = arguments
        self.is_torch_op = is_torch_op
        self.inputs = {name: leaf for name, leaf in leaves(arguments, "") if isinstance(leaf, TapeValue)}
        self.launches_kernels = False
        self.mutates_inputs = False

    @property
    def is_copy(self) -> bool:
        """Whether the step only copies, casts or reshapes its first input."""
        return self.is_torch_op and bool(self.inputs and _COPY_OPS.fullmatch(self.name))

    @property
    def is_sampling(self) -> bool:
        """Whether the step is one of torch's own functions that draw a random sample. A project's function never is."""
        module = getattr(self.identity, "__module__", None) or ""
        is_from_torch = self.is_torch_op or module.startswith("torch.")
        name_without_overload = self.name.partition(".")[0]
        return is_from_torch and name_without_overload.removesuffix("_") in _SAMPLING_OPS

    @property
    def makes_constants(self) -> bool:
        """Whether this recorded call's outputs are kept as constants, instead of being computed again in a replay.

        That is so if they are random or come from no tensor, except for fills such as `torch.zeros` and kernels'
        results.
        """
        if self.launches_kernels:
            return False
        if self.is_sampling:
            return True
        return not self.inputs and not (self.is_torch_op and self.name in _FILL_OPS)

    @property
    def is_known_comparison(self) -> bool:
        """Whether the step is a torch operation that takes a difference, or is named as a standard closeness test."""
        name = self.name.strip("_")
        return name in _CLOSENESS_TESTS or name == "isclose" or (self.is_torch_op and name in _DIFFERENCE_OPS)

    @property
    def reads_kernel_result(self) -> bool:
        """Whether any of the step's inputs was computed from a kernel's result."""
        return any(value.depends_on_kernel for value in self.inputs.values())

    def replay(
        self, tensors: Mapping[TapeValue, Any], dtypes: Mapping[torch.dtype, torch.dtype]
    ) -> dict[int | str, Any]:
        """Repeat this recorded call on other tensors, and return a dict of its results by index and arguments by name.

        `tensors` maps each recorded input to the tensor to use, and `dtypes` replaces dtype arguments. The arguments
        are returned since the call may write them in place. `TapeValue.output_key` is a key of the dict.
        """

        def substitute(_: str, leaf: Any) -> Any:
            """Return the tensor or the dtype that replaces a recorded argument, or else the argument itself."""
            if isinstance(leaf, TapeValue):
                return tensors[leaf]
            return dtypes.get(leaf, leaf) if type(leaf) is torch.dtype else leaf

        args, kwargs = arguments = map_leaves(substitute, self.arguments, "")
        returned = [leaf for _, leaf in leaves(self.function(*args, **kwargs), "")]
        return {**dict(enumerate(returned)), **dict(leaves(arguments, ""))}


class ComparedPair(NamedTuple):
    """Two tensors that one step took together, at least one of which may come from a kernel."""

    first: TapeValue
    second: TapeValue
    # The two are about equal, or they passed the test's own closeness test.
    agrees: bool
    # The step is a known comparison, or has raised an AssertionError.
    is_explicit: bool


class Tape(TorchFunctionMode):
    """A torch function mode that records a test's steps. A `CallWatcher` adds the calls of other functions."""

    def __init__(self) -> None:
        super().__init__()
        self.compared_pairs: list[ComparedPair] = []
        # Steps that turned float tensors into Python numbers, which a replay would not compute again.
        self.scalar_reads: list[TapeStep] = []
        # If the test has failed, tensors that are far apart may have been meant to be equal.
        self.has_test_failed = False
        self._values: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._is_paused = False
        self._steps_in_function = 0

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Run a torch operation, and record it as a step unless the tape is paused."""
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property, such as `.data`
            name = getattr(func.__self__, "__name__", "")
        step = self.begin_step(func, name, func, args, kwargs, is_torch_op=True)
        with self.paused():
            result = func(*args, **kwargs)
        self.end_step(step, args, kwargs, result)
        self.record_comparison(step, args, kwargs, result)
        return result

    @property
    def is_recording(self) -> bool:
        return not self._is_paused

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspend the recording of torch operations inside the `with` block."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    @contextmanager
    def function_scope(self) -> Iterator[None]:
        """Restart the count of recorded operations for a function's body, and restore it after the `with` block.

        Tensors are fingerprinted only in a function's first few hundred operations, so that long loops stay cheap.
        """
        outer_steps, self._steps_in_function = self._steps_in_function, 0
        try:
            yield
        finally:
            self._steps_in_function = outer_steps

    def begin_step(
        self,
        identity: Any,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Any,
        is_torch_op: bool = False,
    ) -> TapeStep:
        """Return a `TapeStep`, the record of a call that is about to be made, with its tensor arguments' present state.

        `identity` says what is called, such as a module's class, and `function` is what repeats the call. `is_torch_op`
        tells one torch operation from a whole call of another function.
        """
        self._steps_in_function += 1
        with torch_function_disabled():
            arguments = map_leaves(self._record_argument, (tuple(args), kwargs), "")
            return TapeStep(identity, name, function, arguments, is_torch_op)

    def end_step(self, step: TapeStep, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        """Finish recording the call `step`, by noting it as the producer of the tensors that it returned or wrote."""
        with torch_function_disabled():
            arguments = {name: leaf for name, leaf in leaves((tuple(args), kwargs), "") if name in step.inputs}
            producer = None if step.makes_constants else step
            self._record_mutated_arguments(step, producer, arguments)
            self._record_results(step, producer, arguments, result)
            if step.name in _SCALAR_READ_OPS and any(value.dtype.is_floating_point for value in step.inputs.values()):
                self.scalar_reads.append(step)

    def record_comparison(self, step: TapeStep, args: Sequence[Any], kwargs: Any, result: Any) -> bool:
        """Note a recorded call as a possible comparison if it takes a kernel's result and another tensor.

        Return whether it does. The pair is stored with whether the two tensors agree. `result` is what the call `step`
        returned, or the AssertionError that it raised.
        """
        values = list(step.inputs.values())
        if len(values) < 2 or step.launches_kernels or not step.reads_kernel_result:
            return False
        tensors = [leaf for name, leaf in leaves((tuple(args), kwargs), "") if name in step.inputs]
        is_explicit = step.is_known_comparison or isinstance(result, AssertionError)
        has_passed = step.name in _CLOSENESS_TESTS and (result is None or result is True)
        tolerance = _EXPLICIT_TOLERANCE if is_explicit else _IMPLICIT_TOLERANCE
        # An even number of tensors is taken for two tuples that are compared in order.
        pair_count = len(values) // 2 if len(values) % 2 == 0 else 1
        with torch_function_disabled():
            for left in range(pair_count):
                right = left + pair_count
                first, second = torch.as_tensor(tensors[left]), torch.as_tensor(tensors[right])
                are_alike = (first.numel(), first.is_floating_point()) == (second.numel(), second.is_floating_point())
                if is_explicit or are_alike:
                    agrees = has_passed or are_close(first, second, tolerance)
                    self.compared_pairs.append(ComparedPair(values[left], values[right], agrees, is_explicit))
        return True

    def list_intended_comparisons(self) -> list[ComparedPair]:
        """Return the pairs of tensors that the test may have meant to be equal, the likeliest first."""
        pairs = self.compared_pairs
        has_failed_by_own_measure = self.has_test_failed and not any(pair.is_explicit for pair in pairs)
        if not has_failed_by_own_measure:
            pairs = [pair for pair in pairs if pair.is_explicit or pair.agrees]
        return sorted(pairs, key=lambda pair: (not pair.is_explicit, not pair.agrees))

    def is_checked_by_test(self, value: TapeValue) -> bool:
        """Return whether the test compares a value, or anything computed from it, or reads it as a Python number."""
        pending = []
        for pair in self.list_intended_comparisons():
            pending += [pair.first, pair.second]
        for step in self.scalar_reads:
            pending += step.inputs.values()
        seen: set[TapeValue] = set()
        while pending and value not in seen:
            ancestor = pending.pop()
            if ancestor not in seen:
                seen.add(ancestor)
                if ancestor.step:
                    pending += ancestor.step.inputs.values()
        return value in seen

    def get_latest_value(self, tensor: torch.Tensor) -> TapeValue | None:
        """Return the latest record of a tensor, which says what operation produced it, or None if it has none."""
        value: TapeValue | None = self._values.get(tensor)
        return value

    def _record_argument(self, _: str, leaf: Any) -> Any:
        """Return what to store for an argument of a recorded call: a tensor's `TapeValue` record, or else the argument.

        A tensor that is new to the recording, or that no recorded call has changed to what it is now, gets a new record
        as a constant.
        """
        if isinstance(leaf, np.ndarray):
            return self._values.get(leaf, leaf)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        known = self.get_latest_value(leaf)
        wants_digest = self._steps_in_function <= _MAX_DIGESTED_STEPS
        is_parameter = isinstance(leaf, torch.nn.Parameter)
        # A write through `.data`, as to a module's weight, leaves the version as it is.
        if known and not _has_changed(known, leaf, compares_digests=wants_digest and is_parameter):
            value = known
        else:
            self._values[leaf] = value = TapeValue(leaf)
            value.was_mutated_via_alias = known is not None and not is_parameter
        value.requires_grad = leaf.requires_grad
        if wants_digest and not value.digest:
            value.digest = _compute_digest(leaf)
        return value

    def _record_mutated_arguments(self, step: TapeStep, producer: TapeStep | None, arguments: dict[str, Any]) -> None:
        """Make a new record for each of the tensor `arguments` that the recorded call `step` wrote in place.

        `producer` is the call to repeat in order to compute them again, or None to keep them as constants.
        """
        for name, tensor in arguments.items():
            if not isinstance(tensor, torch.Tensor):
                continue
            if _has_changed(step.inputs[name], tensor, compares_digests=not step.is_torch_op):
                self._values[tensor] = value = TapeValue(tensor, producer, name)
                step.mutates_inputs = True
                if step.is_torch_op and step.name == "copy_":
                    _mark_as_copy(value, source=list(step.inputs.values())[-1])

    def _record_results(
        self, step: TapeStep, producer: TapeStep | None, arguments: dict[str, Any], result: Any
    ) -> None:
        """Make a record for each tensor in `result`, which the recorded call `step` returned, unless it is an argument.

        `producer` is the call to repeat in order to compute them again, or None to keep them as constants.
        """
        copied = next(iter(step.inputs.values())) if step.is_copy else None
        for index, (_, leaf) in enumerate(leaves(result, "")):
            if isinstance(leaf, torch.Tensor) and not any(leaf is argument for argument in arguments.values()):
                self._values[leaf] = value = TapeValue(leaf, producer, index)
                if copied:
                    _mark_as_copy(value, source=copied)
            elif isinstance(leaf, np.ndarray) and copied:
                self._values[leaf] = copied


def are_close(first: torch.Tensor, second: torch.Tensor, tolerance: float = _EXPLICIT_TOLERANCE) -> bool:
    """Return whether two tensors differ by at most `tolerance` of their norm, going by their first million values."""
    if first.numel() != second.numel() or not (_is_plain_dense(first) and _is_plain_dense(second)):
        return False
    left, right = _take_leading_values(first, first.device), _take_leading_values(second, first.device)
    return bool((left - right).norm() <= tolerance * torch.maximum(left.norm(), right.norm()))


def _take_leading_values(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a tensor's first million values as float64, with magnitudes for complex ones and 0 for non-finite ones."""
    values = tensor.detach().reshape(-1)[: 1 << 20].to(device)
    if values.is_complex():
        values = values.abs()
    return values.double().nan_to_num(0, 0, 0)


def _is_plain_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is strided and holds ordinary values: not sparse, meta, nested or quantised."""
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _has_changed(value: TapeValue, tensor: torch.Tensor, compares_digests: bool) -> bool:
    """Return whether a tensor has changed since it was recorded as `value`.

    Kernels do not bump a tensor's version, so their writes show only with `compares_digests`.
    """
    if (value.version, value.shape, value.dtype) != (version_counter(tensor), tensor.shape, tensor.dtype):
        return True
    return compares_digests and value.digest is not None and value.digest != _compute_digest(tensor)


def _mark_as_copy(value: TapeValue, source: TapeValue) -> None:
    """Mark the recorded tensor `value` as a copy of `source`, so that both count as the same original tensor.

    Do nothing if their numbers of elements differ, or if only one of them holds floats.
    """
    if value.shape.numel() == source.shape.numel() and value.dtype.is_floating_point == source.dtype.is_floating_point:
        value.origin = source.origin


def _compute_digest(tensor: torch.Tensor) -> TensorDigest | None:
    """Return a fingerprint of a tensor's contents, or None for one that has none, such as a sparse or packed one."""
    with suppress(RuntimeError, TypeError, KeyError):
        flat = tensor.detach().reshape(-1).contiguous()
        odd_stride = max(len(flat) // _DIGEST_SAMPLES, 1) | 1
        sample = flat[::odd_stride]
        if sample.is_complex():
            sample = torch.view_as_real(sample)
        words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
        sample_hash = hash(sample.cpu().double().numpy().tobytes())
        return TensorDigest((len(flat), sample_hash), int(words.sum(dtype=torch.int32)))
    return None

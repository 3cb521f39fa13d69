"""Finds the tensors that a test compares a result with, although it may slice, rearrange or scale the result first."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from ....harness.nested import leaves
from .index_maps import IndexTracer, can_probe, is_elementwise_scaling
from .tape import ComparedPair, Tape, TapeStep, TapeValue

# If a test compares less of a result, the base as reference is the better judge, as it covers all of the result.
_MIN_COMPARED_FRACTION = 0.5


@dataclass(frozen=True)
class ExpectedResult:
    """The tensors that a test compares one result of a kernel with."""

    values: list[TapeValue]
    # Whether the result was close to them in the test.
    agrees: bool
    # For each element of the result, its index in the concatenation of the flattened `values`, or -1 if it is not
    # compared. None: there is one value, which is compared with the whole result.
    indices: torch.Tensor | None = None

    @cached_property
    def compared_fraction(self) -> float:
        """The fraction of the result's elements that the test compares."""
        return 1.0 if self.indices is None else (self.indices >= 0).double().mean().item()

    def assemble(self, tensors: Mapping[TapeValue, torch.Tensor]) -> torch.Tensor:
        """Build the tensor that a test expects from a kernel, putting each compared piece where it lies in the result.

        `tensors` maps each tensor that was recorded in the test to its recomputed contents.
        """
        if self.indices is None:
            return tensors[self.values[0]]
        parts = [tensors[value].to(self.indices.device).reshape(-1) for value in self.values]
        return torch.cat(parts)[self.indices]

    def zero_uncompared(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a result with zeros in the elements that the test does not compare, where anything may be left."""
        if self.indices is None or self.compared_fraction == 1 or tensor.shape != self.indices.shape:
            return tensor
        return tensor.masked_fill(self.indices.to(tensor.device) < 0, 0)


def find_whole_comparisons(tape: Tape, result: TapeValue) -> Iterator[ExpectedResult]:
    """Yield each expected tensor with which a test compares the whole of a kernel's `result`.

    `tape` is the recording of the test's operations. Casts and copies just before the comparison are ignored. Tensors
    with as many elements as the result come first.
    """
    size = result.shape.numel()
    pairs = [pair for pair in _iter_kernel_comparisons(tape) if pair.first is result and pair.second is not result]
    for pair in sorted(pairs, key=lambda pair: pair.second.shape.numel() != size):
        yield ExpectedResult([pair.second], pair.agrees and pair.second.shape.numel() == size)


def merge_partial_comparisons(
    tape: Tape, result: TapeValue, varied: Collection[TapeValue], is_usable: Callable[[TapeValue], bool]
) -> ExpectedResult | None:
    """Combine a test's comparisons of slices or permutations of a kernel's `result` into one expected result.

    Return None if they cover too little of it. `tape` is the recording of the test's operations. Which elements are
    compared must not depend on the `varied` inputs, whose values the checks change. An expected tensor counts only if
    `is_usable` accepts it.
    """
    if not can_probe(result):
        return None
    pairs = []
    for pair in _iter_kernel_comparisons(tape):
        is_same_kind = pair.second.dtype.is_floating_point == result.dtype.is_floating_point
        if is_same_kind and pair.first.shape.numel() == pair.second.shape.numel() and is_usable(pair.second):
            pairs.append(pair)
    if not pairs:
        return None
    expected = _merge_pairs(result, pairs, varied)
    required_fraction = _MIN_COMPARED_FRACTION if _can_be_masked(result) else 1
    return expected if expected.compared_fraction >= required_fraction else None


def _merge_pairs(result: TapeValue, pairs: list[ComparedPair], varied: Collection[TapeValue]) -> ExpectedResult:
    """Combine a test's comparisons of parts of a kernel's `result` into one expected result.

    `pairs` are the compared (actual, expected) tensors, and each element takes its expected value from the first pair
    that covers it. A pair is skipped if its choice of elements depends on the `varied` inputs, whose values the checks
    change.
    """
    tracer = IndexTracer(result, varied)
    indices = torch.full([result.shape.numel()], -1, device="cpu")
    values = []
    offset = 0
    all_agree = True
    for pair in pairs:
        taken = tracer.find_source_indices(pair.first)
        if taken is None:
            continue
        newly_covered = ((taken >= 0) & (indices[taken] < 0)).nonzero().view(-1)
        if len(newly_covered):
            indices[taken[newly_covered]] = offset + newly_covered
            values.append(pair.second)
            offset += pair.second.shape.numel()
            all_agree = all_agree and pair.agrees
    return ExpectedResult(values, all_agree, indices.view(result.shape).to(result.device))


def _can_be_masked(result: TapeValue) -> bool:
    """Return whether the elements of a kernel's result that its test ignores can be zeroed before it is checked.

    They cannot in an argument that was written in place, which is checked where it lies, or in 8-bit floats, which
    torch can hardly work with.
    """
    is_written_argument = isinstance(result.output_key, str)
    is_float8 = result.dtype.is_floating_point and result.dtype.itemsize == 1
    return not (is_written_argument or is_float8)


def _iter_kernel_comparisons(tape: Tape) -> Iterator[ComparedPair]:
    """Yield the pairs of tensors that the test recorded on `tape` compares, as (from a kernel, expected).

    If both sides last went through the same lossless operation, such as dequantising, the pair is taken from before it.
    """
    for pair in tape.list_intended_comparisons():
        first, second = pair.first.origin, pair.second.origin
        for actual, expected in ((first, second), (second, first)):
            if actual.depends_on_kernel:
                while earlier := _undo_shared_step(actual, expected):
                    actual, expected = earlier
                yield ComparedPair(actual, expected, pair.agrees, pair.is_explicit)


def _undo_shared_step(actual: TapeValue, expected: TapeValue) -> tuple[TapeValue, TapeValue] | None:
    """Return two compared tensors as they were before the same lossless operation was applied to both, or else None.

    Such an operation is a `view` or an elementwise scaling, as in dequantising. Undoing it on one side alone would
    leave quantised numbers to be compared with real ones.
    """
    actual_step, expected_step = actual.step, expected.step
    if not (actual_step and expected_step):
        return None
    if actual_step.launches_kernels or actual_step.identity != expected_step.identity:
        return None
    names = [name for name, value in actual_step.inputs.items() if value.depends_on_kernel]
    if len(names) != 1 or names[0] not in expected_step.inputs:
        return None
    [name] = names
    actual_input, expected_input = actual_step.inputs[name], expected_step.inputs[name]
    if actual_input.shape != expected_input.shape:
        return None
    if _list_other_arguments(actual_step, name) != _list_other_arguments(expected_step, name):
        return None
    is_bit_view = actual_step.name == "view" and actual_input.dtype == expected_input.dtype
    if is_bit_view or is_elementwise_scaling(actual_input, actual):
        return actual_input.origin, expected_input.origin
    return None


def _list_other_arguments(step: TapeStep, excluded: str) -> list[object]:
    """Return the arguments of a recorded call, except the one named `excluded`, for comparing with another call's.

    A tensor is given as the recorded tensor that it is a copy, cast or reshape of, and anything else as its `repr`.
    """
    others = (leaf for name, leaf in leaves(step.arguments, "") if name != excluded)
    return [leaf.origin if isinstance(leaf, TapeValue) else repr(leaf) for leaf in others]

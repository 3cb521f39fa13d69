"""Extracts from a tape the steps that lead from an operator's inputs to the expected tensors, and replays them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch

from .expected import ExpectedResult, find_whole_comparisons, merge_partial_comparisons
from .input_matching import InputMatch, InputMatcher
from .tape import Tape, TapeStep, TapeValue

# These read a tensor's shape, dtype and device, but none of its values.
_METADATA_ONLY_OPS = ("zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty")
_NOT_COMPARED = "does not compare most of a result with a tensor that it computes from the inputs"


class NoReference(Exception):
    """A test holds no usable reference. The message gives the reason, in words that follow "its test"."""


@dataclass(frozen=True, eq=False)
class ExtractedReference:
    """The steps by which a test computes its expected tensors from an operator's inputs."""

    # The operator's input tensors, and those that it returned or wrote, each by name.
    inputs: Mapping[str, TapeValue]
    results: Mapping[str, TapeValue]
    # For the results that the test compares.
    expected: dict[str, ExpectedResult]
    # The expected tensors with all their ancestors, and those among them that hold the operator's inputs.
    values: set[TapeValue]
    matches: dict[TapeValue, InputMatch]
    # In the order in which the test took them.
    steps: list[TapeStep]

    @property
    def agrees(self) -> bool:
        """Whether each compared result of the kernel was close to its expected tensor in the test."""
        return all(expected.agrees for expected in self.expected.values())

    @property
    def is_ambiguous(self) -> bool:
        """Whether several inputs had the same contents, so that the reference may have them mixed up."""
        return any(match.is_ambiguous for match in self.matches.values())

    def is_differentiable_in(self, name: str) -> bool:
        """Return whether the test's reference computation tracks gradients for the operator's input with this name.

        If the reference tracks no gradients at all, it rules no input out, and the answer is True.
        """
        if not any(value.requires_grad for value in _list_values(self.expected)):
            return True
        return any(value.requires_grad for value, match in self.matches.items() if name in match.input_names)

    def run(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Recompute a test's expected results for new `inputs`, by repeating the operations recorded from the test.

        Return them by name, in the shapes and dtypes of the kernel's results.
        """
        dtypes = self._map_dtypes(inputs)
        tensors = self._make_leaf_tensors(inputs)
        outputs_by_step: dict[TapeStep | None, list[TapeValue]] = {step: [] for step in self.steps}
        for value in self.values - tensors.keys():
            outputs_by_step[value.step].append(value)
        for step in self.steps:
            outputs = step.replay(tensors, dtypes)
            tensors |= {value: outputs[value.output_key] for value in outputs_by_step[step]}
        return {
            name: _convert_like(expected.assemble(tensors), self.results[name], dtypes)
            for name, expected in self.expected.items()
        }

    def _map_dtypes(self, inputs: Mapping[str, torch.Tensor]) -> dict[torch.dtype, torch.dtype]:
        """Map each float dtype of the test's inputs to that of the new inputs, going by the largest input that has it.

        So where the inputs are widened, the test's casts to their dtypes are widened too.
        """
        by_size = sorted(self.inputs.items(), key=lambda item: item[1].shape.numel())
        return {value.dtype: inputs[name].dtype for name, value in by_size if value.dtype.is_floating_point}

    def _make_leaf_tensors(self, inputs: Mapping[str, torch.Tensor]) -> dict[TapeValue, torch.Tensor]:
        """Return the starting tensors for repeating a test's reference computation, keyed by the recorded ones.

        Constants are cloned, and the tensors that held the operator's inputs are rebuilt from the new `inputs`.
        """
        tensors = {}
        for value in self.values:
            if value.constant is not None and value not in self.matches:
                tensors[value] = value.constant.detach().clone()
        for value, match in self.matches.items():
            tensor = match.assemble(inputs)
            had_input_dtype = value.dtype == self.inputs[match.input_names[0]].dtype
            dtype = tensor.dtype if had_input_dtype else value.dtype
            tensors[value] = tensor.reshape(value.shape).to(value.device, dtype, copy=True)
        return tensors


def extract_reference(
    tape: Tape, inputs: Mapping[str, TapeValue], results: Mapping[str, TapeValue]
) -> ExtractedReference:
    """Extract the operations by which a test computes an operator's expected results, to repeat on other inputs.

    `tape` is the recording of the test's operations. `inputs` are the call's input tensors, and `results` those that it
    returned or wrote. Raise NoReference if the test has no usable computation. A wrong kernel gets the same reference
    as a right one, as long as its test compares explicitly or fails.
    """
    matcher = InputMatcher(inputs)
    varied = {value.origin for value in inputs.values() if value.dtype.is_floating_point}
    expected = _find_expected_results(tape, results, varied, matcher)
    values = _collect_ancestors(_list_values(expected), matcher)
    matches = {value: match for value in values if (match := matcher.match(value))}
    steps = {value.step for value in values if value.step and value not in matches}
    ordered_steps = sorted(steps, key=lambda step: step.index)
    reference = ExtractedReference(inputs, results, expected, values, matches, ordered_steps)
    _require_all_inputs_used(reference)
    _require_no_scalars_from_inputs(reference, tape, matcher)
    return reference


def _find_expected_results(
    tape: Tape, results: Mapping[str, TapeValue], varied: Collection[TapeValue], matcher: InputMatcher
) -> dict[str, ExpectedResult]:
    """Return, by name, the expected tensors with which the test recorded on `tape` compares a kernel's `results`.

    Only tensors that can be recomputed from the operator's inputs count, and NoReference is raised if no result has
    one. `matcher` recognises those inputs, and `varied` are the ones whose values the checks change.
    """
    expected = {}
    objections = []
    for name, result in results.items():
        for whole in find_whole_comparisons(tape, result):
            objection = _explain_unusable(whole.values[0], matcher)
            if not objection:
                expected[name] = whole
                break
            objections.append(objection)
        if name not in expected:
            parts = merge_partial_comparisons(tape, result, varied, lambda value: not _explain_unusable(value, matcher))
            if parts:
                expected[name] = parts
    if not expected:
        raise NoReference(objections[0] if objections else _NOT_COMPARED)
    return expected


def _list_values(expected: Mapping[str, ExpectedResult]) -> list[TapeValue]:
    """Return in one flat list the recorded tensors that a test expects, given them grouped by the kernel's results."""
    return [value for result in expected.values() for value in result.values]


def _collect_ancestors(values: Iterable[TapeValue], matcher: InputMatcher) -> set[TapeValue]:
    """Return these recorded tensors of a test, and all the tensors that they were computed from.

    The search stops at the operator's inputs, which `matcher` recognises. Raise NoReference if it meets the result of a
    kernel.
    """
    pending = list(values)
    ancestors = set()
    while pending:
        value = pending.pop()
        if value in ancestors:
            continue
        ancestors.add(value)
        if matcher.match(value) or not value.step:
            continue
        if value.step.launches_kernels:
            raise NoReference(f"compares it with the result of other kernels, those of {value.step.name}")
        pending += value.step.inputs.values()
    return ancestors


def _explain_unusable(expected: TapeValue, matcher: InputMatcher) -> str:
    """Return why an expected tensor cannot be recomputed for other inputs, or "" if it can."""
    try:
        ancestors = _collect_ancestors([expected], matcher)
    except NoReference as error:
        return str(error)
    if any(value.was_mutated_via_alias and not matcher.match(value) for value in ancestors):
        return "builds its expected tensor by writing to views of it"
    if not _depends_on_inputs(ancestors, matcher):
        return "compares it with a tensor that is not computed from its inputs"
    return ""


def _depends_on_inputs(ancestors: set[TapeValue], matcher: InputMatcher) -> bool:
    """Return whether a test's expected tensor is one of the operator's inputs, or depends on an input's values.

    `ancestors` holds that tensor and all that it was computed from, and `matcher` recognises the inputs among them.
    Taking only an input's shape, as `zeros_like` does, does not count.
    """
    steps = {value.step for value in ancestors if value.step and not matcher.match(value)}
    if not steps:
        return any(matcher.match(value) for value in ancestors)
    for step in steps:
        if step.name not in _METADATA_ONLY_OPS and any(matcher.match(value) for value in step.inputs.values()):
            return True
    return False


def _require_all_inputs_used(reference: ExtractedReference) -> None:
    """Raise NoReference if the reference ignores a float input, since the checks vary each of those."""
    used = set()
    for match in reference.matches.values():
        used |= {reference.inputs[name].origin for name in match.input_names}
    for name, value in reference.inputs.items():
        is_varied = value.dtype.is_floating_point and value.shape.numel() and name not in reference.results
        if is_varied and value.origin not in used:
            raise NoReference(f"does not compute its expected tensor from {name} as the kernel gets it")


def _require_no_scalars_from_inputs(reference: ExtractedReference, tape: Tape, matcher: InputMatcher) -> None:
    """Raise NoReference if a test turns input data into a Python number before its reference computation ends.

    The reference may use that number, as from `.item()`, and repeating it on other inputs would keep the old one.
    `tape` is the recording of the test's operations, and `matcher` recognises the operator's inputs in it.
    """
    last_index = max((step.index for step in reference.steps), default=-1)
    for step in tape.scalar_reads:
        if step.index >= last_index:
            continue
        try:
            ancestors = _collect_ancestors(step.inputs.values(), matcher)
        except NoReference:  # the number comes from a kernel, and is only looked at
            continue
        if any(matcher.match(value) for value in ancestors):
            raise NoReference(f"takes a number out of the inputs with `{step.name}`, which could not follow them")


def _convert_like(tensor: torch.Tensor, result: TapeValue, dtypes: Mapping[torch.dtype, torch.dtype]) -> torch.Tensor:
    """Return a tensor with a result's device, its dtype as `dtypes` maps it, and its shape if the sizes agree."""
    if tensor.numel() == result.shape.numel():
        tensor = tensor.reshape(result.shape)
    return tensor.to(result.device, dtypes.get(result.dtype, result.dtype))

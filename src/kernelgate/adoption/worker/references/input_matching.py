"""Finds the values in a test that hold an operator's inputs, so that a replay can put other inputs in their place."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from .index_maps import IndexTracer, can_probe, recompute_flat
from .tape import TapeValue


@dataclass(frozen=True)
class InputMatch:
    """How to rebuild a test's value from an operator's inputs: it equals one, or some were cut or permuted from it."""

    input_names: list[str]
    # For each element of the value, its index in the concatenation of those inputs and `remainder`, all flattened.
    # None: the value equals the one input.
    indices: torch.Tensor | None = None
    # The value's own contents, if the inputs do not cover all of it.
    remainder: torch.Tensor | None = None
    # The value equals several inputs, so one that was not matched yet was chosen.
    is_ambiguous: bool = False

    def assemble(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Rebuild a test's tensor from new `inputs` of the operator, which are given by name.

        The tensor either equals one input, or is pieced together from the inputs that the test sliced or permuted out
        of it.
        """
        first = inputs[self.input_names[0]]
        if self.indices is None:
            return first
        parts = [inputs[name] for name in self.input_names]
        if self.remainder is not None:
            parts.append(self.remainder)
        return torch.cat([part.to(self.indices.device, first.dtype).reshape(-1) for part in parts])[self.indices]


class InputMatcher:
    """Matches a test's values with the `inputs` of one call of an operator, which are given by name."""

    def __init__(self, inputs: Mapping[str, TapeValue]) -> None:
        self._inputs = inputs
        self._matches: dict[TapeValue, InputMatch | None] = {}
        self._sources_by_input = {
            name: _collect_sources(value) for name, value in inputs.items() if value.dtype.is_floating_point
        }

    def match(self, value: TapeValue) -> InputMatch | None:
        """Return how to rebuild a tensor recorded in a test from the operator's inputs, or None if it holds none.

        It holds an input if it equals that input, or if the test sliced or permuted the input out of it.
        """
        if value not in self._matches:
            self._matches[value] = self._match_equal_input(value) or self._match_rearranged_inputs(value.origin)
        return self._matches[value]

    def _match_equal_input(self, value: TapeValue) -> InputMatch | None:
        """Return an `InputMatch` naming the operator's input that equals a tensor recorded in a test, or else None.

        An input that is a copy, cast or reshape of the same tensor is preferred to one that only has the same contents.
        """
        for name, candidate in self._inputs.items():
            if candidate.origin is value.origin:
                return InputMatch([name])
        equal = [name for name, candidate in self._inputs.items() if _have_same_contents(candidate, value)]
        return self._choose_among_equal_inputs(value, equal) if equal else None

    def _choose_among_equal_inputs(self, value: TapeValue, names: list[str]) -> InputMatch:
        """Decide which of the operator's inputs a test's tensor stands for, when all in `names` have its contents.

        Tests that seed each tensor alike give several inputs the same contents. An input of the tensor's shape is
        preferred, then one that is a Parameter just if the tensor is, and then one that no other tensor has matched.
        The returned `InputMatch` says whether the choice was ambiguous.
        """
        differences = {
            name: (self._inputs[name].shape != value.shape, self._inputs[name].is_parameter != value.is_parameter)
            for name in names
        }
        likeliest = [name for name in names if differences[name] == min(differences.values())]
        already_matched: set[str] = set()
        for other, match in self._matches.items():
            if match and other.origin is not value.origin:
                already_matched.update(match.input_names)
        chosen = min(likeliest, key=lambda name: name in already_matched)
        origins = {self._inputs[name].origin for name in likeliest}
        return InputMatch([chosen], is_ambiguous=len(origins) > 1 and value.dtype.is_floating_point)

    def _match_rearranged_inputs(self, value: TapeValue) -> InputMatch | None:
        """Return how to rebuild a test's tensor from the operator's inputs that were sliced or permuted out of it.

        An example is a packed `qkv` that is split into `q`, `k` and `v`. Return None if there are no such inputs. Only
        inputs that repeat no element of the tensor count, since a check varies each element on its own.
        """
        candidates = [name for name, sources in self._sources_by_input.items() if value in sources]
        if not (candidates and value.dtype.is_floating_point and can_probe(value)):
            return None
        tracer = IndexTracer(value)
        indices = torch.full([value.shape.numel()], -1, device="cpu")
        names = []
        covered = 0
        for name in candidates:
            taken = tracer.find_source_indices(self._inputs[name])
            if taken is None or (taken < 0).any():
                continue
            is_disjoint_from_others = (indices[taken] < 0).all()
            if is_disjoint_from_others and len(taken.unique()) == len(taken):
                indices[taken] = torch.arange(covered, covered + len(taken), device=taken.device)
                covered += len(taken)
                names.append(name)
        if covered == len(indices):
            return InputMatch(names, indices.to(value.device))
        remainder = recompute_flat(value) if names else None
        if remainder is None:
            return None
        indices = indices.where(indices >= 0, torch.arange(covered, covered + len(indices), device="cpu"))
        return InputMatch(names, indices.to(value.device), remainder)


def _collect_sources(value: TapeValue) -> set[TapeValue]:
    """Return the set of a tensor recorded in a test and all that it was computed from, stopping at kernels' results.

    A copy, cast or reshape is represented by the tensor that it was made from.
    """
    pending = [value]
    sources = set()
    while pending:
        source = pending.pop().origin
        if source in sources:
            continue
        sources.add(source)
        if source.step and not source.step.launches_kernels:
            pending += source.step.inputs.values()
    return sources


def _have_same_contents(first: TapeValue, second: TapeValue) -> bool:
    """Return whether two values hold the same numbers, going by their digests. Their shapes and widths may differ."""
    if not (first.digest and second.digest and first.digest.sample == second.digest.sample):
        return False
    if first.dtype == second.dtype:
        return first.digest.checksum == second.digest.checksum
    return first.dtype.is_floating_point == second.dtype.is_floating_point

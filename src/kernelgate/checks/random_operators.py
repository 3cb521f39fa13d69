"""Judges an operator that draws random numbers, and not the same ones as its reference, by many calls of each."""

import random
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch

from ..harness.blame import error_context
from ..harness.inputs import Inputs
from ..harness.nested import map_leaves
from ..harness.subject import Subject
from ..records.faults import FaultKind
from .call import KernelCall
from .oracle.answer import Answer
from .oracle.distribution import FALSE_ALARM_RATE, find_worst_distance
from .oracle.judgement import TensorJudgement
from .oracle.observation import Observation, Tensors, is_gradient
from .oracle.reference import Reference
from .oracle.steps import StepTolerance
from .oracle.tolerance import FloatTolerance, Tolerance

_SEED_ARGUMENT = re.compile(r"(^|[_.])seeds?(\[\d+\])?$")
# Fewer elements need more calls.
_VALUES_WANTED = 1 << 13
_FEWEST_CALLS = 128
_MOST_CALLS = 1024
_MOST_ELEMENTS_TESTED = 4096
# Values are equal within this many rounding steps of the tensor's largest.
_SLACK_IN_EPS = 2
_SLACK_IN_EPS_IN_FP32 = 32

# The tested elements of each tensor, with a row for each call.
Draws = dict[str, torch.Tensor]


class DistributionJudge:
    """Judges the tensors in `names` by their distribution over many calls. `is_brief` makes a quarter of the calls."""

    def __init__(
        self, subject: Subject, inputs: Inputs, answer: Answer, names: Collection[str], is_brief: bool = False
    ) -> None:
        self._subject = subject
        self._inputs = inputs
        self._answer = answer
        self.names = list(names)
        self._call_count = _choose_call_count([answer.tolerances[name] for name in names], is_brief)

    @classmethod
    def create_if_needed(
        cls, subject: Subject, inputs: Inputs, answer: Answer, judgements: Sequence[TensorJudgement]
    ) -> Self | None:
        """Return a judge that tests a random kernel statistically over many calls, or None if one call will do.

        One call will do unless the reference is random and the kernel may draw other numbers than it. `subject` holds
        the test case, and `answer` the reference's results. `judgements` are the verdicts on one call of the kernel,
        made with the same seed as the reference's.
        """
        if not answer.is_random:
            return None
        tolerances = answer.tolerances
        measured = {
            judgement.tensor: judgement
            for judgement in judgements
            if judgement.error is not None and tolerances[judgement.tensor].truth.numel()
        }
        draws_as_the_reference = not any(
            judgement.is_wrong or _are_limits_useless(judgement.tolerance)
            for name, judgement in measured.items()
            if not is_gradient(name)
        )
        # Tokens can equal the reference's by chance, where floats cannot.
        candidates = [name for name in measured if not draws_as_the_reference or not tolerances[name].is_inexact]
        if not candidates:
            return None
        judge = cls(subject, inputs, answer, candidates)
        judge.names = [
            name
            for name in candidates
            if judge._varies_in_reference(name) or (measured[name].is_wrong and not tolerances[name].is_inexact)
        ]
        return judge if judge.names else None

    @property
    def remark(self) -> str:
        """A note for the report that says by how many calls the operator was judged."""
        calls = self._call_count
        return f"it is random, and was judged by {calls:,} calls, with a false-alarm rate of {FALSE_ALARM_RATE:g}"

    def for_other_inputs(self, inputs: Inputs, answer: Answer) -> Self:
        """Return a judge of the same tensors' distributions on varied inputs, which makes a quarter of the calls."""
        return type(self)(self._subject, inputs, answer, self.names, is_brief=True)

    @cached_property
    def draws(self) -> Draws:
        """The kernel's results over many calls, each with another seed."""
        with error_context(circumstance="with another seed"):
            return self._collect_draws(self._call_kernel, "kernel", self._call_count)

    def revise_judgements(self, judgements: Sequence[TensorJudgement]) -> list[TensorJudgement]:
        """Return the per-tensor verdicts of one call, with those on random tensors replaced by statistical tests.

        Those compare the tensor's distribution over many calls with the reference's. A tensor that is missing, or has
        the wrong shape, dtype or device, stays wrong.
        """
        revised = []
        for judgement in judgements:
            if judgement.tensor in self.names and judgement.error is not None:
                judgement = self._judge_distribution(judgement.tensor)
            revised.append(judgement)
        return revised

    @cached_property
    def _reference_draws(self) -> Draws:
        """Samples of the reference's random results, by tensor name, from twice as many calls as the kernel gets.

        Half are compared with the kernel's samples, and half serve as the baseline for rank-based statistics.
        """
        return self._collect_draws(self._call_reference, "reference", 2 * self._call_count)

    def _varies_in_reference(self, name: str) -> bool:
        """Return whether the reference gives different values for a tensor with different seeds."""
        draws = self._reference_draws[name]
        return bool((draws != draws[0]).any())

    def _judge_distribution(self, name: str) -> TensorJudgement:
        """Test whether a tensor, and for a gradient its products with outputs, are distributed as the reference's."""
        keys = [key for key in self._reference_draws if key == name or key.endswith(f" times {name}")]
        rate = FALSE_ALARM_RATE / len(self._reference_draws)
        distances = {}
        for key in keys:
            if key not in self.draws:
                detail = f"{name} is missing, or has another shape, with other seeds"
                return TensorJudgement(name, FaultKind.WRONG_SHAPE, detail)
            expected, model = self._reference_draws[key].chunk(2)
            slack = self._compute_slack(name, expected)
            distances[key] = find_worst_distance(self.draws[key], expected, model, slack, rate)

        worst_key = max(distances, key=lambda key: distances[key].size / distances[key].limit)
        worst = distances[worst_key]
        if worst.size <= worst.limit:
            return TensorJudgement(name, error=worst.size, limit=worst.limit, is_by_distribution=True)
        if isinstance(worst.where, int):
            where = self._describe_element(name, worst_key, worst.where)
        else:
            where = f"in {worst.where}"
        detail = (
            f"over {self._call_count:,} calls, {worst_key} differs from the reference's {where}; "
            f"the distributions are {worst.size:.2f} apart, limit {worst.limit:.2f}"
        )
        severity = {f"{name}: gap": worst.size}
        return TensorJudgement(
            name, FaultKind.WRONG_DISTRIBUTION, detail, worst.size, worst.limit, severity, is_by_distribution=True
        )

    def _describe_element(self, name: str, key: str, column: int) -> str:
        """Return words for a message on one element of the random tensor `name`: its position, and its mean over calls.

        Both the kernel's mean and the reference's are given. `key` names the matrix of samples, and `column` is the
        element's column in it.
        """
        tolerance = self._answer.tolerances[name]
        flat_index = self._choose_elements(name)[column]
        position = [int(flat_index)]
        if len(tolerance.shape) and tolerance.shape.numel() == tolerance.truth.numel():  # not if packed or complex
            position = [int(index) for index in torch.unravel_index(flat_index, tolerance.shape)]
        actual_mean = float(self.draws[key][:, column].mean())
        expected_mean = float(self._reference_draws[key][:, column].mean())
        return f"at {position}, whose mean is {actual_mean:.4g} and should be about {expected_mean:.4g}"

    def _call_kernel(self, subject: Subject, inputs: Inputs) -> Observation:
        """Run the kernel forward and backward with the case's current random seed, and return its results."""
        subject.reseed()
        return KernelCall(subject, inputs, self._answer.incoming, None).forward().backward().finish().seen

    def _call_reference(self, subject: Subject, inputs: Inputs) -> Observation:
        """Run the reference forward and backward with the case's current random seed, and return its results."""
        return Reference(subject, inputs, self._answer.incoming).compute_yardstick()

    def _collect_draws(self, call: Callable[[Subject, Inputs], Observation], seed_label: str, count: int) -> Draws:
        """Run `call` with `count` different seeds, and return each random tensor's sampled elements, a row per call.

        A tensor that does not always have the right shape is left out. `seed_label` selects the seeds, so that the
        kernel and the reference get different ones.
        """
        seeds = random.Random(f"{seed_label} {self._subject.seed}").sample(range(2**31), count)
        elements = {name: self._choose_elements(name) for name in self.names}
        rows: dict[str, list[torch.Tensor]] = {}
        for seed in seeds:
            seen = call(self._subject.with_seed(seed), _replace_seed_arguments(self._inputs, seed))
            values = self._extract_elements(seen, elements)
            for key, row in (values | self._multiply_gradients_by_outputs(values)).items():
                rows.setdefault(key, []).append(row)
        return {key: torch.stack(collected) for key, collected in rows.items() if len(collected) == count}

    def _extract_elements(self, seen: Observation, elements: Tensors) -> dict[str, torch.Tensor]:
        """Return a sample of each of a call's results `seen`, by name, as float64 on the CPU.

        `elements` gives the flat indices to take from each. A result that is missing or has the wrong shape is left
        out.
        """
        values = {}
        for name, index in elements.items():
            tensor, tolerance = seen.get(name), self._answer.tolerances[name]
            if tensor is not None and tensor.shape == tolerance.shape:
                chosen = tolerance.to_rows(tensor).flatten()[index.to(tensor.device)]
                values[name] = chosen.double().cpu().nan_to_num(torch.inf)
        return values

    def _multiply_gradients_by_outputs(self, values: Tensors) -> dict[str, torch.Tensor]:
        """Return the elementwise product of each gradient in `values` with each output of the same shape.

        The keys are like "output times x.grad". The products' distribution shows whether the backward pass used the
        same random numbers, such as a dropout mask, as the forward pass.
        """
        tolerances = self._answer.tolerances
        products = {}
        for gradient in filter(is_gradient, values):
            for output in values:
                if not is_gradient(output) and tolerances[output].shape == tolerances[gradient].shape:
                    products[f"{output} times {gradient}"] = values[output] * values[gradient]
        return products

    def _choose_elements(self, name: str) -> torch.Tensor:
        """Return the flat indices of a tensor's elements that are tested: up to 4,096, evenly spaced."""
        count = self._answer.tolerances[name].truth.numel()
        spaced = torch.linspace(0, count - 1, min(count, _MOST_ELEMENTS_TESTED), dtype=torch.float64, device="cpu")
        return spaced.round().long()

    def _compute_slack(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        """Return how far apart two values of each tested element may be and count as equal. Integers get none."""
        tolerance = self._answer.tolerances[name]
        if not isinstance(tolerance, FloatTolerance):
            return expected.new_zeros(expected.shape[1])
        sizes = expected.abs().nan_to_num(0, 0)
        steps = _SLACK_IN_EPS_IN_FP32 if tolerance.is_full_precision else _SLACK_IN_EPS
        return steps * tolerance.eps * (sizes.amax(0) + sizes.mean())


def _choose_call_count(tolerances: Sequence[Tolerance], is_brief: bool) -> int:
    """Return how many calls to sample when testing a random kernel's distribution: more for smaller results.

    `tolerances` give the results' sizes, of which the smallest counts. `is_brief` asks for about a quarter as many.
    """
    elements = max(min(tolerance.truth.numel() for tolerance in tolerances), 1)
    calls = min(max(_VALUES_WANTED // elements, _FEWEST_CALLS), _MOST_CALLS)
    return max(calls // 4, _FEWEST_CALLS // 2) if is_brief else calls


def _are_limits_useless(tolerance: Tolerance | None) -> bool:
    """Return whether a tolerance admits nearly anything, as when the reference draws other numbers in another dtype."""
    if isinstance(tolerance, FloatTolerance):
        return tolerance.relative_noise > 0.1
    return isinstance(tolerance, StepTolerance) and tolerance.is_inexact and tolerance.unstable_share > 0.25


def _replace_seed_arguments(inputs: Inputs, seed: int) -> Inputs:
    """Return the inputs with each `torch.Generator`, and each integer that is named as a seed, derived from `seed`."""

    def reseed_argument(name: str, value: Any) -> Any:
        """Return a new generator or seed in place of an argument that is one, and any other argument unchanged."""
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).manual_seed(seed)
        if not _SEED_ARGUMENT.search(name):
            return value
        if isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64):
            drawn = torch.randint(2**31, value.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
            return drawn.to(value)
        return seed if type(value) is int else value

    values = {name: map_leaves(reseed_argument, value, name) for name, value in inputs.values.items()}
    return replace(inputs, values=values)

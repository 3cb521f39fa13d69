"""An operator that draws random numbers, and not the same ones as its reference. Many calls of each are compared."""

import random
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch

from ..harness.blame import during
from ..harness.inputs import Inputs
from ..harness.nested import map_leaves
from ..harness.subject import Subject
from .call import Call
from .oracle.answer import Answer, Judgement
from .oracle.distribution import FALSE_ALARM_RATE, widest_gap
from .oracle.observation import Observation, Tensors, is_gradient
from .oracle.reference import Reference
from .oracle.steps import Steps
from .oracle.tolerance import Margin, Tolerance

_SEED = re.compile(r"(^|[_.])seeds?(\[\d+\])?$")
# Fewer elements need more calls.
_VALUES_WANTED, _FEWEST_CALLS, _MOST_CALLS = 1 << 13, 128, 1024
_MOST_ELEMENTS = 4096
# Values are equal within this many rounding steps of the tensor's largest.
_SLACK, _SLACK_IN_FP32 = 2, 32

# Each tensor's values, with a row for each call.
Draws = dict[str, torch.Tensor]


class Sampler:
    """Judges the tensors in `names` by their distribution. `is_brief` makes a quarter of the calls."""

    def __init__(
        self, subject: Subject, inputs: Inputs, answer: Answer, names: Collection[str], is_brief: bool = False
    ) -> None:
        self._subject, self._inputs, self._answer, self.names = subject, inputs, answer, list(names)
        elements = max(min(answer.tolerances[name].truth.numel() for name in names), 1)
        calls = min(max(_VALUES_WANTED // elements, _FEWEST_CALLS), _MOST_CALLS)
        self._calls = max(calls // 4, _FEWEST_CALLS // 2) if is_brief else calls
        self.remark = (
            f"it is random, and was judged by {self._calls:,} calls, with a false-alarm rate of {FALSE_ALARM_RATE:g}"
        )

    @classmethod
    def if_needed(
        cls, subject: Subject, inputs: Inputs, answer: Answer, judgements: Sequence[Judgement]
    ) -> Self | None:
        """Make one for the tensors that a single call cannot judge, given the judgements of one."""
        if not answer.is_random:
            return None
        by_limits = {
            it.tensor: it for it in judgements if it.error is not None and answer.tolerances[it.tensor].truth.numel()
        }
        draws_alike = not any(
            each.kind or _is_scattered(answer.tolerances[name])
            for name, each in by_limits.items()
            if not is_gradient(name)
        )
        # Tokens can be the reference's by luck, where floats cannot.
        names = [name for name in by_limits if not draws_alike or not answer.tolerances[name].is_inexact]
        if not names:
            return None
        sampler = cls(subject, inputs, answer, names)
        varying = [name for name in names if (sampler._expected[name] != sampler._expected[name][0]).any()]
        sampler.names = [
            it for it in names if it in varying or (by_limits[it].kind and not answer.tolerances[it].is_inexact)
        ]
        return sampler if sampler.names else None

    def on(self, inputs: Inputs, answer: Answer) -> Self:
        """Make a brief one for the same tensors, with other inputs."""
        return type(self)(self._subject, inputs, answer, self.names, is_brief=True)

    @cached_property
    def draws(self) -> Draws:
        def call(subject: Subject, inputs: Inputs) -> Observation:
            subject.reseed()
            return Call(subject, inputs, self._answer.incoming, None).forward().backward().finish().seen

        with during(circumstance="with another seed"):
            return self._draw(call, "kernel", self._calls)

    def revised(self, judgements: Sequence[Judgement]) -> list[Judgement]:
        """Replace the judgements of random tensors by those of their distributions. A wrong form stays wrong."""
        drawn = [each.tensor for each in judgements if each.tensor in self.names and each.error is not None]
        return [self._judge(each.tensor) if each.tensor in drawn else each for each in judgements]

    def _judge(self, name: str) -> Judgement:
        tested = [key for key in self._expected if key == name or key.endswith(f" times {name}")]
        rate = FALSE_ALARM_RATE / len(self._expected)
        gaps = {}
        for key in tested:
            if key not in self.draws:
                return Judgement(name, "wrong shape", f"{name} is missing, or has another shape, with other seeds")
            expected, model = self._expected[key].chunk(2)
            gaps[key] = widest_gap(self.draws[key], expected, model, self._slack(name, expected), rate)
        key, gap = max(gaps.items(), key=lambda it: it[1].size / it[1].limit)
        if gap.size <= gap.limit:
            return Judgement(name, error=gap.size, limit=gap.limit, is_drawn=True)
        where = f"in {gap.where}"
        if isinstance(gap.where, int):
            shape, at = self._answer.tolerances[name].shape, self._places(name)[gap.where]
            is_plain = shape.numel() == self._answer.tolerances[name].truth.numel() and len(shape)
            means = (float(draws[key][:, gap.where].mean()) for draws in (self.draws, self._expected))
            place = [int(index) for index in torch.unravel_index(at, shape)] if is_plain else [int(at)]
            where = "at {}, whose mean is {:.4g} and should be about {:.4g}".format(place, *means)
        detail = (
            f"over {self._calls:,} calls, {key} differs from the reference's {where}; "
            f"the distributions are {gap.size:.2f} apart, limit {gap.limit:.2f}"
        )
        return Judgement(name, "wrong distribution", detail, gap.size, gap.limit, {f"{name}: gap": gap.size}, True)

    @cached_property
    def _expected(self) -> Draws:
        def call(subject: Subject, inputs: Inputs) -> Observation:
            return Reference(subject, inputs, self._answer.incoming).yardstick()

        return self._draw(call, "reference", 2 * self._calls)

    def _draw(self, call: Callable[[Subject, Inputs], Observation], whose: str, count: int) -> Draws:
        """Call with a new seed each time. A tensor that does not always come in its shape is left out."""
        seeds, rows = random.Random(f"{whose} {self._subject.seed}"), dict[str, list[torch.Tensor]]()
        places = {name: self._places(name) for name in self.names}
        for seed in seeds.sample(range(2**31), count):
            seen = call(self._subject.with_seed(seed), _seeded(self._inputs, seed))
            values = {
                name: tolerance.rows(tensor).flatten()[at.to(tensor.device)].double().cpu().nan_to_num(torch.inf)
                for name, at in places.items()
                if (tensor := seen.get(name)) is not None
                and tensor.shape == (tolerance := self._answer.tolerances[name]).shape
            }
            for name, row in (values | self._products(values)).items():
                rows.setdefault(name, []).append(row)
        return {name: torch.stack(each) for name, each in rows.items() if len(each) == count}

    def _products(self, values: Tensors) -> Draws:
        """Multiply each gradient by the outputs of its shape, to see that the backward pass used the same draw."""
        shapes = {name: self._answer.tolerances[name].shape for name in values}
        return {
            f"{output} times {gradient}": values[output] * values[gradient]
            for gradient in filter(is_gradient, values)
            for output in values
            if not is_gradient(output) and shapes[output] == shapes[gradient]
        }

    def _places(self, name: str) -> torch.Tensor:
        count = self._answer.tolerances[name].truth.numel()
        return (
            torch.linspace(0, count - 1, min(count, _MOST_ELEMENTS), dtype=torch.float64, device="cpu").round().long()
        )

    def _slack(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        if not isinstance(margin := self._answer.tolerances[name], Margin):
            return expected.new_zeros(expected.shape[1])
        sizes = expected.abs().nan_to_num(0, 0)
        steps = _SLACK_IN_FP32 if margin.eps <= torch.finfo(torch.float32).eps else _SLACK
        return steps * margin.eps * (sizes.amax(0) + sizes.mean())


def _is_scattered(tolerance: Tolerance) -> bool:
    """Whether the reference itself draws other numbers in another dtype, which leaves the limits useless."""
    if isinstance(tolerance, Margin):
        return tolerance.relative_noise > 0.1
    return isinstance(tolerance, Steps) and tolerance.is_inexact and tolerance.share_in_doubt > 0.25


def _seeded(inputs: Inputs, seed: int) -> Inputs:
    """Replace each argument that is a generator, or an integer that is called a seed."""

    def another(name: str, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).manual_seed(seed)
        if not _SEED.search(name):
            return value
        if isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64):
            drawn = torch.randint(2**31, value.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
            return drawn.to(value)
        return seed if type(value) is int else value

    values = {name: map_leaves(another, value, name) for name, value in inputs.values.items()}
    return replace(inputs, values=values)

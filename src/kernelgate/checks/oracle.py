"""Runs the reference to learn what the kernel should give, and how closely."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..harness.blame import acting
from ..harness.inputs import Inputs
from ..harness.subject import Subject, allow_tf32
from .observation import Incoming, Observation, copies_of, observe
from .rounding import NarrowingWatch, RoundingNoise
from .tolerance import Tolerance

_NOISY_RUNS = 4
_TF32_EPS = 2.0**-10


class Oracle:
    def __init__(self, subject: Subject, inputs: Inputs) -> None:
        self._subject, self._inputs = subject, inputs
        operator = subject.operator
        reference = subject.load("reference", "reference", operator.reference)
        self._exact = subject.load("reference", "truth", operator.truth) if operator.truth else reference
        self._generator = torch.Generator(subject.device).manual_seed(subject.seed + 1)
        self._eps = _case_eps(subject, inputs)

        self.incoming: dict[str, torch.Tensor] = {}
        self.yardstick = self._run(reference, inputs.with_data(lambda _, tensor: tensor.clone()), self._draw_incoming)
        watch = NarrowingWatch()
        truth = self._run_exactly(watch)
        self.narrows_to = None if watch.narrowest == torch.float64 else watch.narrowest
        self.tolerances: dict[str, Tolerance] = {}
        with acting("reference"):
            for name, tensor in self.yardstick.items():
                exact = truth.get(name)
                if tensor is not None and (exact is None or exact.shape != tensor.shape):
                    raise ValueError(f"its {name} is missing or has another shape when it is run in float64")
                if tensor is not None and exact is not None:
                    self.tolerances[name] = Tolerance(exact, tensor, self._eps)
        for _ in range(_NOISY_RUNS):
            noisy = self._run_exactly(RoundingNoise(self._eps, self._generator))
            for name, tolerance in self.tolerances.items():
                if (tensor := noisy.get(name)) is not None:
                    tolerance.add_noisy_run(tensor)

    def _draw_incoming(self, outputs: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        for name, output in outputs.items():
            if output.requires_grad:
                drawn = torch.randn(output.shape, generator=self._generator, device=self._generator.device)
                self.incoming[name] = drawn.to(output.device, output.dtype)
        return copies_of(self.incoming)(outputs)

    def _run_exactly(self, mode: AbstractContextManager[Any]) -> Observation:
        widened = self._inputs.with_data(lambda _, tensor: tensor.to(_widest(tensor.dtype), copy=True))
        widened = widened.replacing(lambda _, dtype: _widest(dtype), kind=torch.dtype)
        with _without_tf32(self._subject):
            return self._run(self._exact, widened, copies_of(self.incoming), mode)

    def _run(
        self,
        reference: Callable[..., Any],
        inputs: Inputs,
        incoming: Incoming,
        mode: AbstractContextManager[Any] | None = None,
    ) -> Observation:
        subject = self._subject
        subject.reseed()
        with acting("reference"), mode or nullcontext():
            arguments = inputs.writable(subject.written_arguments)
            return observe(lambda: arguments.pass_to(reference), inputs, incoming, subject.operator.mutates)


def _widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _case_eps(subject: Subject, inputs: Inputs) -> float:
    """The rounding step that the kernel's arithmetic is entitled to. 8-bit inputs are widened before any is done."""
    dtypes = [tensor.dtype for tensor in inputs.tensors.values()]
    if "dtype" in subject.case.params:
        dtypes.append(getattr(torch, subject.case.params["dtype"]))
    steps = [torch.finfo(dtype).eps for dtype in dtypes if _widest(dtype).is_floating_point and dtype.itemsize > 1]
    eps = max(steps, default=torch.finfo(torch.float32).eps)
    return max(eps, _TF32_EPS) if subject.case.tf32 else eps


@contextmanager
def _without_tf32(subject: Subject) -> Iterator[None]:
    allow_tf32(False)
    try:
        yield
    finally:
        allow_tf32(subject.case.tf32)

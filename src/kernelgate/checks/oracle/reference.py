"""Runs the reference: as the case is, in float64, and in float64 with imitated rounding."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch

from ...harness.blame import Raised, acting, during
from ...harness.inputs import Inputs
from ...harness.nested import output_tensors
from ...harness.settings import allow_tf32
from ...harness.subject import Subject
from .observation import Observation, Tensors, fitted, gradients, snapshot
from .rounding import RoundingNoise, jitter

_TF32_EPS = 2.0**-10
_IN_FLOAT64 = "on float64 inputs (`truth` can name another function for those)"


class Reference:
    """Incoming gradients that are not given are drawn during the first run."""

    def __init__(self, subject: Subject, inputs: Inputs, incoming: Tensors | None = None) -> None:
        self._subject, self._inputs = subject, inputs
        operator = subject.operator
        self._ordinary = subject.load("reference", "reference", operator.reference)
        self._exact = subject.load("reference", "truth", operator.truth) if operator.truth else self._ordinary
        self.eps = _case_eps(subject, inputs)
        self._default_dtype = torch.get_default_dtype()
        self.incoming = dict(incoming or {})

    def yardstick(self) -> Observation:
        return self._run(self._ordinary, self._inputs.with_data(lambda _, tensor: tensor.clone()), nullcontext())

    def truth(self, mode: AbstractContextManager[Any] | None = None) -> Observation:
        try:
            return self._run_exactly(lambda tensor: tensor, mode or nullcontext())
        except Raised as raised:
            if self._default_dtype == torch.float64 or raised.ends_the_case:
                raise
        # It may make tensors in the default dtype. Widening those from the start would change its random numbers.
        self._default_dtype = torch.float64
        return self.truth(mode)

    def noisy(self, draw: int, eps: float, inputs_too: bool) -> Observation:
        """Run in float64 with imitated rounding. One `draw` moves each value the same way, in proportion to `eps`."""
        generator = self._generator(2 + draw)

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            is_inexact = tensor.is_floating_point() or tensor.is_complex()
            return jitter(tensor, eps, generator) if inputs_too and is_inexact else tensor

        return self._run_exactly(moved, RoundingNoise(eps, generator))

    def with_incoming_shuffled(self, draw: int) -> Self:
        generator, other = torch.Generator().manual_seed(draw), copy.copy(self)
        other.incoming = {
            name: each.flatten()[torch.randperm(each.numel(), generator=generator).to(each.device)].view(each.shape)
            for name, each in self.incoming.items()
        }
        return other

    def _generator(self, stream: int) -> torch.Generator:
        return torch.Generator(self._subject.device).manual_seed(self._subject.seed + stream)

    def _run_exactly(
        self, move: Callable[[torch.Tensor], torch.Tensor], mode: AbstractContextManager[Any]
    ) -> Observation:
        widened = self._inputs.with_data(lambda _, tensor: move(tensor.to(_widest(tensor.dtype), copy=True)))
        widened = widened.replacing(lambda _, dtype: _widest(dtype), kind=torch.dtype)
        with _exact_settings(self._subject, self._default_dtype), during(circumstance=_IN_FLOAT64):
            return self._run(self._exact, widened, mode)

    def _run(self, function: Callable[..., Any], inputs: Inputs, mode: AbstractContextManager[Any]) -> Observation:
        subject = self._subject
        subject.reseed()
        with acting("reference"), mode:
            outputs = output_tensors(inputs.writable(subject.written_arguments).pass_to(function))
            seen = snapshot(outputs, inputs, subject.operator.mutates)
            self._draw_incoming(outputs)
            copies = {name: gradient.clone() for name, gradient in fitted(self.incoming, outputs).items()}
            return seen | gradients(outputs, inputs, copies)

    def _draw_incoming(self, outputs: Tensors) -> None:
        if not self.incoming:
            generator = self._generator(1)
            for name, output in outputs.items():
                if output.requires_grad:
                    drawn = torch.randn(output.shape, generator=generator, device=generator.device)
                    self.incoming[name] = drawn.to(output.device, output.dtype)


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
def _exact_settings(subject: Subject, default_dtype: torch.dtype) -> Iterator[None]:
    usual = torch.get_default_dtype()
    allow_tf32(False)
    torch.set_default_dtype(default_dtype)
    try:
        yield
    finally:
        allow_tf32(subject.case.tf32)
        torch.set_default_dtype(usual)

"""Runs the reference: as the case is, in float64, and in float64 with imitated rounding."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch

from ...harness.blame import Raised, acting, during
from ...harness.inputs import Inputs
from ...harness.nested import judged_tensors
from ...harness.settings import allow_tf32, without_cudnn
from ...harness.subject import Subject
from .observation import Observation, Tensors, fitted, gradients, snapshot
from .operations import is_eight_bits
from .rounding import Fp8Accumulation, RoundingNoise
from .ties import Choosing
from .widening import Widening, widest

_TF32_EPS = 2.0**-10
_IN_FLOAT64 = "on float64 inputs (`truth` can name another function for those)"

Modes = Sequence[AbstractContextManager[Any]]


@dataclass(frozen=True)
class _Precision:
    """A way to run the reference more exactly than the case does."""

    # The inputs are cast to at least this type, or left as they are.
    inputs: torch.dtype | None
    widens_casts: bool = False
    # How exact its results are, if that is less than float64.
    shortfall: str = ""


# The first that the reference accepts is used.
_PRECISIONS = (
    _Precision(torch.float64, widens_casts=True),
    _Precision(torch.float64, shortfall="its own casts"),
    _Precision(torch.float32, shortfall="float32"),
    _Precision(None, shortfall="the case's own dtypes"),
)
# For a reference that stays in float64 by itself.
_UNAIDED = _Precision(torch.float64)


class Reference:
    """Incoming gradients that are not given are drawn during the first run.

    `variation` names the inputs if kernelgate has varied them. `picks` replace those of its top-k and sorting calls.
    """

    def __init__(
        self,
        subject: Subject,
        inputs: Inputs,
        incoming: Tensors | None = None,
        variation: str = "",
        picks: Mapping[int, torch.Tensor] | None = None,
    ) -> None:
        self._subject, self._inputs, self._variation, self._picks = subject, inputs, variation, picks
        operator = subject.operator
        self.coarsest = _coarsest_dtype(subject, inputs)
        self.eps = max(torch.finfo(self.coarsest).eps, _TF32_EPS * subject.case.tf32)
        self._precisions = list(_PRECISIONS[: 2 if operator.truth else None])
        if subject.reference_narrows is False:
            self._precisions.insert(0, _UNAIDED)
        self.incoming = dict(incoming or {})
        # Whether a noisy run has met a product that fp8 tensor cores may do.
        self.has_fp8_product = False

    @cached_property
    def _ordinary(self) -> Callable[[Inputs], Any]:
        return self._subject.reference()

    @cached_property
    def _exact(self) -> Callable[[Inputs], Any]:
        return self._subject.reference("truth") if self._subject.operator.truth else self._ordinary

    @property
    def shortfall(self) -> str:
        """What limits the truth's precision, if float64 does not."""
        return self._precisions[0].shortfall

    def yardstick(self, *modes: AbstractContextManager[Any]) -> Observation:
        with during(variation=self._variation):
            return self._run(self._ordinary, self._inputs.with_data(lambda _, tensor: tensor.clone()), modes)

    def truth(self, *modes: AbstractContextManager[Any]) -> Observation:
        refusals, _ = [], self._exact  # a function that cannot be imported has refused nothing
        for at in range(len(precisions := self._precisions)):
            self._precisions = precisions[at:]
            try:
                with during(variation=self._variation):
                    return self._run_exactly(lambda tensor: tensor, modes)
            except Raised as raised:
                if raised.ends_the_case or isinstance(raised.error, MemoryError):
                    raise
                refusals.append(raised)
        raise refusals[0]

    def noisy(
        self,
        draw: int,
        eps: float,
        inputs_too: bool,
        *modes: AbstractContextManager[Any],
        fp8_reach: float = 0.0,
        keeps_ties: bool = False,
    ) -> Observation:
        """Run with imitated rounding. One `draw` moves each value the same way, in proportion to `eps`.

        The result is empty if that takes a value out of the reference's domain.
        """
        generator, variation = self._generator(2 + draw), f"{self._variation or 'inputs'} with rounding"
        noise, accumulation = RoundingNoise(eps, generator, keeps_ties), Fp8Accumulation(fp8_reach, generator)

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            is_inexact = (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
            return noise.jitter.move(tensor) if inputs_too and is_inexact else tensor

        with during(variation=variation):
            seen = self._subject.unless_refused(
                variation, lambda: self._run_exactly(moved, [noise, *modes], accumulation if fp8_reach else None)
            )
        self.has_fp8_product |= accumulation.applies
        return seen or {}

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
        self, move: Callable[[torch.Tensor], torch.Tensor], modes: Modes, accumulation: Fp8Accumulation | None = None
    ) -> Observation:
        precision = self._precisions[0]

        def widened(dtype: torch.dtype, is_needed: bool = False) -> torch.dtype:
            # A reference must widen 8-bit inputs itself, and what it rounds to such a type is its point.
            is_kept = is_eight_bits(dtype) and not (is_needed or self._subject.operator.truth)
            if is_kept or not precision.inputs or not (dtype.is_floating_point or dtype.is_complex):
                return dtype
            return widest(dtype) if precision.inputs == torch.float64 or dtype.itemsize >= 8 else precision.inputs

        def copied(name: str, tensor: torch.Tensor) -> torch.Tensor:
            duplicate = tensor.to(widened(tensor.dtype, name in self._inputs.differentiable), copy=True)
            if accumulation and is_eight_bits(tensor.dtype):
                accumulation.from_fp8.set([duplicate])
            return move(duplicate)

        inputs = self._inputs.with_data(copied).replacing(lambda _, dtype: widened(dtype), kind=torch.dtype)
        # In a float64 case, a cast to float32 is a rounding like any other.
        widens = precision.widens_casts and self.coarsest != torch.float64
        widening = Widening(self.coarsest if self.coarsest.itemsize == 2 else None)
        modes = [*([accumulation] if accumulation else []), *([widening] if widens else []), *modes]
        convolutions = without_cudnn() if precision.inputs == torch.float64 else nullcontext()
        with _without_tf32(self._subject), convolutions, during(circumstance=_IN_FLOAT64):
            seen = self._run(self._exact, inputs, modes)
        if self._subject.reference_narrows is None:
            self._subject.reference_narrows = widening.is_needed or not widens
            self._precisions[:0] = [] if self._subject.reference_narrows else [_UNAIDED]
        return seen

    def _run(self, function: Callable[[Inputs], Any], inputs: Inputs, modes: Modes) -> Observation:
        """Run a function under dispatch modes, of which the last sees each operation first."""
        subject, inputs = self._subject, inputs.with_own_generators()
        subject.reseed()
        with acting("reference"), ExitStack() as entered:
            for mode in [*modes, *([Choosing(self._picks)] if self._picks else [])]:
                entered.enter_context(mode)
            outputs = judged_tensors(function(inputs.writable(subject.written_arguments)))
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


def _coarsest_dtype(subject: Subject, inputs: Inputs) -> torch.dtype:
    """The type whose rounding the kernel's arithmetic is entitled to. 8-bit inputs are widened before any is done."""
    dtypes = [tensor.dtype for tensor in inputs.tensors.values()]
    if "dtype" in subject.case.params:
        dtypes.append(getattr(torch, subject.case.params["dtype"]))
    floats = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


@contextmanager
def _without_tf32(subject: Subject) -> Iterator[None]:
    allow_tf32(False)
    try:
        yield
    finally:
        allow_tf32(subject.case.tf32)

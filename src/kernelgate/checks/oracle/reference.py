"""Runs the reference: in the case's own dtypes, in float64, and in float64 with imitated rounding."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch

from ...harness.blame import ProjectError, error_context, running_code_of
from ...harness.inputs import Inputs
from ...harness.nested import judged_tensors
from ...harness.settings import allow_tf32, without_cudnn
from ...harness.subject import Subject
from .float64 import Float64Mode, widest_dtype
from .observation import Observation, Tensors, compute_gradients, copy_forward_results, fit_incoming_gradients
from .operations import is_eight_bit_float
from .rounding import Fp8AccumulationNoise, RoundingNoise
from .ties import ForcedIndices, SelectionRecorder

_TF32_EPS = 2.0**-10
_IN_FLOAT64 = "on float64 inputs (`truth` can name another function for those)"
# These are added to the case's seed, so that each use has random numbers of its own.
_INCOMING_SEED_OFFSET = 1
_NOISE_SEED_OFFSET = 2

# A dispatch mode, or another context such as autocast, that the reference runs under.
RunContext = AbstractContextManager[Any]


@dataclass(frozen=True)
class _Precision:
    """A way to run the reference more exactly than the case does."""

    # The inputs are cast to at least this type, or left as they are.
    input_dtype: torch.dtype | None
    # The reference's own casts to float32 give float64 too.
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
_PLAIN_FLOAT64 = _Precision(torch.float64)


@dataclass(frozen=True)
class NoisyRun:
    """What the reference gave with imitated rounding."""

    # Empty if the rounding took a value out of the reference's domain.
    results: Observation
    # The run imitated fp8 tensor cores, and met a matrix product that they may do.
    has_fp8_product: bool = False


class Reference:
    """An operator's reference function, bound to one set of inputs.

    Incoming gradients that are not given are drawn during the first run. `variation` says how kernelgate has varied the
    inputs, if it has. `forced_indices` replace the results of the reference's top-k and sorting calls.
    """

    def __init__(
        self,
        subject: Subject,
        inputs: Inputs,
        incoming: Tensors | None = None,
        variation: str = "",
        forced_indices: ForcedIndices | None = None,
    ) -> None:
        self._subject = subject
        self._inputs = inputs
        self.incoming = dict(incoming or {})
        self.variation = variation
        self._forced_indices = forced_indices
        # The first is in use. Those that the reference refuses are dropped.
        self._precisions = _list_precisions(subject)

    @cached_property
    def coarsest_dtype(self) -> torch.dtype:
        """The least precise float dtype of the case, whose rounding the kernel's arithmetic is entitled to.

        8-bit inputs do not count, since they are widened before any arithmetic is done.
        """
        dtypes = [tensor.dtype for tensor in self._inputs.tensors.values()]
        if "dtype" in self._subject.case.params:
            dtypes.append(getattr(torch, self._subject.case.params["dtype"]))
        if self._subject.case.precision:
            dtypes.append(getattr(torch, self._subject.case.precision))
        floats = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
        return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    @property
    def allows_tf32(self) -> bool:
        """Whether the kernel may multiply matrices in TF32."""
        return self._subject.case.tf32

    @cached_property
    def eps(self) -> float:
        """The machine epsilon of the case's coarsest dtype, or that of TF32 if the case allows it and it is larger."""
        eps = torch.finfo(self.coarsest_dtype).eps
        return max(eps, _TF32_EPS) if self.allows_tf32 else eps

    @property
    def is_full_precision(self) -> bool:
        """Whether the case computes in float32 or wider, without TF32."""
        return self.eps <= torch.finfo(torch.float32).eps

    @property
    def may_round_inputs(self) -> bool:
        """Whether a kernel may be as wrong as rounding the inputs makes it: they are varied, or may be narrowed."""
        case = self._subject.case
        return bool(self.variation or case.precision or (case.submission and case.tf32))

    @property
    def shortfall(self) -> str:
        """A phrase for what limits the reference's most exact run, such as "float32", or "" if it is all in float64."""
        return self._precisions[0].shortfall

    def compute_yardstick(self, *contexts: RunContext) -> Observation:
        """Run the reference in the case's own dtypes, inside `contexts`, and return its outputs and gradients."""

        def run() -> Observation:
            """Run the reference on dense copies of the inputs."""
            return self._run(self._function, self._inputs.map_tensors(lambda _, tensor: tensor.clone()), contexts)

        with error_context(variation=self.variation):
            return self._run_or_load("yardstick", contexts, run)

    def compute_as_laid_out(self) -> Observation:
        """Run the reference in the case's own dtypes, on tensors that keep their strides, offsets and storages.

        Every other run gets dense copies, which any reference accepts.
        """
        with error_context(variation=self.variation):
            return self._run(self._function, self._inputs.copy(), (), keeps_layout=True)

    def compute_truth(self, *contexts: RunContext) -> Observation:
        """Run the reference in float64, or as exactly as it allows, and return its outputs and gradients."""
        _ = self._truth_function  # loaded here, so that a failed import is not taken for a refusal of float64
        refusals = []
        precisions = self._precisions
        for position in range(len(precisions)):
            self._precisions = precisions[position:]
            try:
                with error_context(variation=self.variation):
                    run = partial(self._run_in_high_precision, lambda tensor: tensor, contexts)
                    return self._run_or_load(("truth", self._precisions[0]), contexts, run)
            except ProjectError as raised:
                if raised.is_fatal or isinstance(raised.error, MemoryError):
                    raise
                refusals.append(raised)
        raise refusals[0]

    def compute_noisy(
        self,
        run: int,
        eps: float,
        *contexts: RunContext,
        perturbs_inputs: bool = False,
        fp8_error_scale: float = 0.0,
        keeps_ties: bool = False,
    ) -> NoisyRun:
        """Run the reference in float64, with each arithmetic result multiplied by 1 + U(±eps/2) to imitate rounding.

        The same `run` number moves each value the same way, in proportion to `eps`. `fp8_error_scale` times the error
        of fp8 tensor cores is added to products of fp8 matrices. With `keeps_ties`, equal values move alike.
        """
        generator = self._noise_generator(run)
        noise = RoundingNoise(eps, generator, keeps_ties)
        fp8_noise = Fp8AccumulationNoise(fp8_error_scale, generator) if fp8_error_scale else None

        def perturb_input(tensor: torch.Tensor) -> torch.Tensor:
            """Perturb an input in place, if inputs are to be perturbed and it holds floats of 16 bits or more."""
            is_inexact = (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
            return noise.jitter.apply_(tensor) if perturbs_inputs and is_inexact else tensor

        variation = f"{self.variation or 'inputs'} with rounding"
        manner = "noisy", self._precisions[0], self._subject.seed, run, eps, perturbs_inputs, keeps_ties
        observers = [fp8_noise, *contexts] if fp8_noise else contexts
        run_noisy = partial(self._run_in_high_precision, perturb_input, [noise, *contexts], fp8_noise)
        with error_context(variation=variation):
            results = self._subject.try_reference(variation, lambda: self._run_or_load(manner, observers, run_noisy))
        return NoisyRun(results or {}, has_fp8_product=fp8_noise is not None and fp8_noise.has_met_a_product)

    def with_incoming_shuffled(self, seed: int) -> Self:
        """Return a copy in which the elements of each incoming gradient are in a random order."""
        generator = torch.Generator().manual_seed(seed)
        shuffled = copy.copy(self)
        shuffled.incoming = {}
        for name, gradient in self.incoming.items():
            order = torch.randperm(gradient.numel(), generator=generator).to(gradient.device)
            shuffled.incoming[name] = gradient.flatten()[order].view(gradient.shape)
        return shuffled

    @cached_property
    def _function(self) -> Callable[[Inputs], Any]:
        """The function that the manifest names as the operator's `reference`."""
        return self._subject.reference()

    @cached_property
    def _truth_function(self) -> Callable[[Inputs], Any]:
        """The function to run in float64: the operator's `truth` if it names one, and else its `reference`."""
        return self._subject.reference("truth") if self._subject.operator.truth else self._function

    def _run_or_load(
        self, manner: object, observers: Sequence[RunContext], run: Callable[[], Observation]
    ) -> Observation:
        """Return `run()`, or what that has given in another process. `manner` says how it runs the reference.

        A run cannot be left out if it does more than give results: if `observers` watch it, or it draws gradients.
        """
        subject = self._subject
        if observers or self._inputs.differentiable or self._forced_indices or subject.reference_draws:
            return run()
        return subject.share_reference_run((manner, self.coarsest_dtype, subject.case.tf32), self._inputs, run)

    def _noise_generator(self, run: int) -> torch.Generator:
        """Return a fresh `torch.Generator`, seeded by the number `run`, for noise that imitates rounding."""
        return torch.Generator(self._subject.device).manual_seed(self._subject.seed + _NOISE_SEED_OFFSET + run)

    def _run_in_high_precision(
        self,
        perturb_input: Callable[[torch.Tensor], torch.Tensor],
        contexts: Sequence[RunContext],
        fp8_noise: Fp8AccumulationNoise | None = None,
    ) -> Observation:
        """Run the reference in float64, or the best precision that it accepts, and return its outputs and gradients.

        `perturb_input` is applied to the copy of each input tensor. The run is inside the context managers `contexts`,
        and inside `fp8_noise`, which imitates the error of fp8 tensor cores, if that is given.
        """
        precision = self._precisions[0]
        inputs = self._widen_inputs(precision, perturb_input, fp8_noise)
        # In a float64 case, a cast to float32 is a rounding like any other.
        widens_casts = precision.widens_casts and self.coarsest_dtype != torch.float64
        float64_mode = Float64Mode(self.coarsest_dtype if self.coarsest_dtype.itemsize == 2 else None)
        outer: list[RunContext] = []
        if fp8_noise:
            outer.append(fp8_noise)
        if widens_casts:
            outer.append(float64_mode)
        convolutions = without_cudnn() if precision.input_dtype == torch.float64 else nullcontext()
        with _without_tf32(self._subject), convolutions, error_context(circumstance=_IN_FLOAT64):
            results = self._run(self._truth_function, inputs, [*outer, *contexts])

        # The mode is slow, so later runs do without it if the first shows that it changes nothing.
        if self._subject.reference_narrows is None:
            self._subject.reference_narrows = float64_mode.has_intervened or not widens_casts
            if not self._subject.reference_narrows:
                self._precisions.insert(0, _PLAIN_FLOAT64)
        return results

    def _widen_inputs(
        self,
        precision: _Precision,
        perturb_input: Callable[[torch.Tensor], torch.Tensor],
        fp8_noise: Fp8AccumulationNoise | None,
    ) -> Inputs:
        """Return a copy of the inputs with float tensors and dtype arguments raised to `precision`, such as float64.

        Each tensor is then passed through `perturb_input`. `fp8_noise`, if given, is told which ones were 8-bit floats.
        """

        def widen_tensor(name: str, tensor: torch.Tensor) -> torch.Tensor:
            """Return a copy of an input in a more precise dtype, with any noise applied.

            A copy of 8-bit floats is registered as such, so that the error of fp8 matrix products can be imitated.
            """
            dtype = self._widen_dtype(tensor.dtype, precision, needs_gradient=name in self._inputs.differentiable)
            widened = tensor.to(dtype, copy=True)
            if fp8_noise and is_eight_bit_float(tensor.dtype):
                fp8_noise.from_fp8.add([widened])
            return perturb_input(widened)

        inputs = self._inputs.map_tensors(widen_tensor)
        return inputs.map_values(lambda _, dtype: self._widen_dtype(dtype, precision), kind=torch.dtype)

    def _widen_dtype(self, dtype: torch.dtype, precision: _Precision, needs_gradient: bool = False) -> torch.dtype:
        """Return the dtype that replaces `dtype` when the reference is run in a higher `precision`, such as float64.

        Integers and booleans stay. So do 8-bit floats, unless `needs_gradient` or the operator names a `truth`
        function.
        """
        if not precision.input_dtype or not (dtype.is_floating_point or dtype.is_complex):
            return dtype
        # A reference must widen 8-bit inputs itself, and what it rounds to such a type is its point.
        if is_eight_bit_float(dtype) and not (needs_gradient or self._subject.operator.truth):
            return dtype
        if precision.input_dtype == torch.float64 or dtype.itemsize >= 8:
            return widest_dtype(dtype)
        return precision.input_dtype

    def _run(
        self,
        function: Callable[[Inputs], Any],
        inputs: Inputs,
        contexts: Sequence[RunContext],
        keeps_layout: bool = False,
    ) -> Observation:
        """Run a function forward and backward inside `contexts`. The last dispatch mode sees each operation first.

        The backward pass gets dense copies of the incoming gradients, unless `keeps_layout`.
        """
        subject = self._subject
        inputs = inputs.with_own_generators()
        subject.reseed()
        with running_code_of("reference"), ExitStack() as entered:
            for context in contexts:
                entered.enter_context(context)
            if self._forced_indices:
                entered.enter_context(SelectionRecorder(self._forced_indices))
            outputs = judged_tensors(function(inputs.writable(subject.written_arguments)))
            results = copy_forward_results(outputs, inputs, subject.operator.mutates)
            self._draw_incoming(outputs)
            fitted = fit_incoming_gradients(self.incoming, outputs)
            if keeps_layout:
                incoming = Inputs(fitted, positional=False).copy().values
            else:
                incoming = {name: gradient.clone() for name, gradient in fitted.items()}
            return results | compute_gradients(outputs, inputs, incoming)

    def _draw_incoming(self, outputs: Tensors) -> None:
        """Draw a random incoming gradient for each differentiable output, unless there are some already."""
        if self.incoming:
            return
        generator = torch.Generator(self._subject.device).manual_seed(self._subject.seed + _INCOMING_SEED_OFFSET)
        for name, output in outputs.items():
            if output.requires_grad:
                drawn = torch.randn(output.shape, generator=generator, device=generator.device)
                self.incoming[name] = drawn.to(output.device, output.dtype)


def _list_precisions(subject: Subject) -> list[_Precision]:
    """List the precisions in which to try computing the exact reference result, the best first."""
    precisions = list(_PRECISIONS)
    if subject.operator.truth:  # such a function exists to take float64
        precisions = [precision for precision in precisions if precision.input_dtype == torch.float64]
    if subject.reference_narrows is False:
        precisions.insert(0, _PLAIN_FLOAT64)
    return precisions


@contextmanager
def _without_tf32(subject: Subject) -> Iterator[None]:
    """Switch TF32 off inside the block, and back to the case's setting afterwards."""
    allow_tf32(False)
    try:
        yield
    finally:
        allow_tf32(subject.case.tf32)

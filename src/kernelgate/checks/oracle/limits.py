"""Derives the limits of an answer from runs of the reference, and widens them step by step.

Each step takes limits and returns new ones, and sees only the reference, never a kernel's results. To allow for another
kind of rounding, write such a function and list it in `WIDENING_STEPS`. docs/checks.md gives the reasons for each.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...harness.blame import running_code_of
from .observation import PACKED_FP4, Observation, is_gradient
from .operations import is_eight_bit_float
from .rounding import SummationNoise, Tf32Truncation
from .solution import Solution
from .steps import StepTolerance
from .ties import IndexOutput, RandomTieBreaker, ScoreSelection, SelectionRecorder
from .tolerance import FloatTolerance, Tolerance, underflow_threshold

# Each run of the reference has a number, which seeds its noise.
_NOISE_RUNS = range(4)
_JUMP_RUNS = range(_NOISE_RUNS.stop, _NOISE_RUNS.stop + 16)
# A quantiser has thousands of elements near a step, and each must be seen to cross it.
_STEP_RUNS = range(_JUMP_RUNS.stop, _JUMP_RUNS.stop + 48)
# The size of a nudge, in eps. It is well past any sound kernel's rounding, so that a step within that rounding's reach
# is crossed in about half of the runs.
_NUDGE_IN_EPS = 4
_NUDGE_IN_EPS_IN_FP32 = 64
# The share of a nudge that is small enough to show the reference's slope.
_TANGENT_SHARE = 2.0**-10
# Truncation errs alike in every run, so it needs less margin than noise. The RMS limit is then 1.5 times its error,
# which admits a kernel that chains three products where the reference chains two.
_TRUNCATION_WEIGHT = 0.75


@dataclass(frozen=True)
class Leeway:
    """What a check grants to float results beyond the derived limits, because it has made the inputs harder."""

    # Multiplies every limit.
    factor: float = 1.0
    # Is then added to the limits of the tensor of each name.
    absolute: Mapping[str, torch.Tensor | float] = field(default_factory=dict)
    # Results may be anything where the truth is NaN or infinite.
    ignores_non_finite_truth: bool = False


NO_LEEWAY = Leeway()


@dataclass(frozen=True)
class AnswerLimits:
    """How far each of a kernel's results may be from the truth."""

    tolerances: Mapping[str, Tolerance]
    # For outputs that hold top-k or sorting indices: which scores count as tied.
    indices: Mapping[str, IndexOutput]
    # The reference multiplies fp8 matrices, and the tolerances include the error of fp8 tensor cores.
    allows_for_fp8: bool = False

    @property
    def float_tolerances(self) -> dict[str, FloatTolerance]:
        """The tolerances of the tensors that are judged by the size of their error."""
        return {name: tolerance for name, tolerance in self.tolerances.items() if isinstance(tolerance, FloatTolerance)}

    @property
    def has_stepped_tensors(self) -> bool:
        """Whether some result holds integers, booleans or floats of at most 8 bits.

        These are judged by which values rounding can take the reference to, and not by the size of their error.
        """
        return any(tolerance.is_stepped for tolerance in self.tolerances.values())

    def with_tolerances(self, changed: Mapping[str, Tolerance]) -> Self:
        """Return a copy in which some tensors have other tolerances."""
        return replace(self, tolerances={**self.tolerances, **changed})

    def with_noisy_run(self, noisy: Observation, weight: float | None = None, only_stepped: bool = False) -> Self:
        """Return these error limits widened to allow for `noisy`, the reference's results under imitated rounding.

        Errors in floats are multiplied by `weight`. With `only_stepped`, only the limits of integers, booleans and
        floats of at most 8 bits are widened.
        """
        widened = {}
        for name, tolerance in self.tolerances.items():
            tensor = noisy.get(name)
            if tensor is not None and (tolerance.is_stepped or not only_stepped):
                widened[name] = tolerance.with_noisy_run(tensor, weight)
        return self.with_tolerances(widened)

    def with_row_noise(self, names: Iterable[str], truth: Observation, noisy: Observation) -> Self:
        """Return these error limits with those on each row of the float tensors `names` widened for rounding.

        The rounding error is the difference between the reference's exact results `truth` and its perturbed ones
        `noisy`.
        """
        tolerances, widened = self.float_tolerances, {}
        for name in names:
            exact, perturbed = truth.get(name), noisy.get(name)
            if exact is not None and perturbed is not None:
                widened[name] = tolerances[name].with_row_noise(exact, perturbed)
        return self.with_tolerances(widened)

    def with_scores(self, selections: Sequence[ScoreSelection], only_computed: bool = False) -> Self:
        """Return these limits widened so that more near-ties are accepted in a kernel's top-k or sort indices.

        `selections` are the top-k and sort calls of another run of the reference. Each score's range grows to include
        its value there, and scores whose ranges overlap count as tied. With `only_computed`, outputs whose scores are
        the inputs themselves stay as they are.
        """
        indices = dict(self.indices)
        for name, output in self.indices.items():
            if not only_computed or output.has_computed_scores:
                indices[name] = output.with_scores(selections)
        return replace(self, indices=indices)


def derive_limits(solution: Solution, looseness: float, leeway: Leeway) -> AnswerLimits:
    """Return each result's error limits, from how far the reference in the case's dtypes is from itself in float64.

    `solution` holds both runs. `looseness` is the manifest's `loosen` factor, which multiplies the limits, and `leeway`
    is extra error that a check allows because it has made the inputs harder.
    """
    tolerances: dict[str, Tolerance] = {}
    with running_code_of("reference"):
        for name, yardstick in solution.yardstick.items():
            if yardstick is None:
                continue
            truth = solution.truth.get(name)
            if truth is None or truth.shape != yardstick.shape:
                raise ValueError(f"its {name} is missing or has another shape when it is run in float64")
            if _is_judged_by_steps(yardstick, looseness):
                tolerances[name] = StepTolerance.derive(truth, yardstick, may_be_indices=solution.makes_selections)
            else:
                tolerances[name] = FloatTolerance.derive(
                    truth,
                    yardstick,
                    solution.reference.eps,
                    is_gradient=is_gradient(name),
                    factor=looseness * leeway.factor,
                    absolute=leeway.absolute.get(name, 0.0),
                    ignores_non_finite_truth=leeway.ignores_non_finite_truth,
                )
    return AnswerLimits(tolerances, solution.indices)


def allow_for_rounding(solution: Solution, limits: AnswerLimits) -> AnswerLimits:
    """Return the error limits widened to cover ordinary rounding in the kernel's intermediate values.

    That is measured by rerunning the reference of `solution` with every arithmetic result off by up to half an epsilon.
    """
    reference = solution.reference
    for run in _NOISE_RUNS:
        recorder = SelectionRecorder()
        modes = [recorder] if solution.makes_selections else []
        noisy = reference.compute_noisy(run, reference.eps, *modes, perturbs_inputs=reference.may_round_inputs)
        limits = limits.with_scores(recorder.selections).with_noisy_run(noisy.results)
    if limits.indices:
        recorder = SelectionRecorder()
        reference.compute_yardstick(recorder)
        limits = limits.with_scores(recorder.selections)
    return limits


def allow_for_tf32_truncation(solution: Solution, limits: AnswerLimits) -> AnswerLimits:
    """Widen the limits by the error of products whose factors are truncated to TF32, if the case allows TF32."""
    if not solution.reference.allows_tf32:
        return limits
    # A fused attention would hide its products.
    truncated = solution.reference.compute_noisy(_NOISE_RUNS.start, 0.0, sdpa_kernel(SDPBackend.MATH), Tf32Truncation())
    return limits.with_noisy_run(truncated.results, _TRUNCATION_WEIGHT)


def allow_for_fp8_accumulation(solution: Solution, limits: AnswerLimits) -> AnswerLimits:
    """Widen the limits by the error of fp8 tensor cores, if the reference multiplies two fp8 matrices."""
    for run in _NOISE_RUNS:
        noisy = solution.reference.compute_noisy(run, 0.0, fp8_error_scale=1.0)
        if not (noisy.has_fp8_product or limits.allows_for_fp8):
            break
        limits = replace(limits.with_noisy_run(noisy.results, weight=1), allows_for_fp8=True)
    return limits


def allow_for_other_incoming_gradients(solution: Solution, limits: AnswerLimits) -> AnswerLimits:
    """Return the limits with those on each gradient's rows widened by reruns with the output gradients shuffled.

    With only one set of output gradients, a row and its measured rounding error can be small by chance.
    """
    if not solution.reference.incoming:
        return limits
    gradient_names = [name for name in limits.float_tolerances if is_gradient(name)]
    for run in _NOISE_RUNS:
        shuffled = solution.reference.with_incoming_shuffled(run)
        truth = shuffled.compute_truth()
        noisy = shuffled.compute_noisy(run, shuffled.eps, perturbs_inputs=shuffled.may_round_inputs)
        limits = limits.with_row_noise(gradient_names, truth, noisy.results)
    return limits


def allow_for_summation(solution: Solution, limits: AnswerLimits) -> AnswerLimits:
    """Widen the per-row limits by what float32 sums lose, which matters in a short row whose terms cancel."""
    eps = min(solution.reference.eps, torch.finfo(torch.float32).eps)
    for run in _NOISE_RUNS:
        summation = SummationNoise(eps, run)
        noisy = solution.reference.compute_noisy(run, 0.0, summation)
        if not summation.has_met_a_sum:
            break
        limits = limits.with_row_noise(limits.float_tolerances, solution.truth, noisy.results)
    return limits


def allow_for_discontinuities(solution: Solution, limits: AnswerLimits) -> AnswerLimits:
    """Return the error limits widened to accept either side of each jump in the reference that rounding can cross.

    Jumps are found by rerunning the reference with a small and a tiny perturbation. It is discontinuous where the first
    response is not the second scaled up.
    """
    size = _nudge_size(solution)
    before = limits.float_tolerances
    for run in _JUMP_RUNS:
        far, limits = _run_nudged(solution, limits, run, size)
        near, limits = _run_nudged(solution, limits, run, size * _TANGENT_SHARE)
        widened = {}
        for name, tolerance in limits.float_tolerances.items():
            far_result, near_result = far.get(name), near.get(name)
            if far_result is not None and near_result is not None:
                jumps = before[name].find_jumps(far_result, near_result, 1 / _TANGENT_SHARE)
                widened[name] = tolerance.with_jumps(jumps)
        limits = limits.with_tolerances(widened).with_noisy_run(far, only_stepped=True)
    return limits


def allow_for_neighbouring_steps(solution: Solution, limits: AnswerLimits) -> AnswerLimits:
    """Return the limits widened so that integer and 8-bit float results near a rounding boundary may fall either way.

    The values to accept are collected from many slightly perturbed runs of the reference.
    """
    if not limits.has_stepped_tensors:
        return limits
    for run in _STEP_RUNS:
        # The largest of many tied values would otherwise move only upwards, and take its scale with it.
        nudged, limits = _run_nudged(solution, limits, run, _nudge_size(solution), keeps_ties=run % 2 == 0)
        limits = limits.with_noisy_run(nudged, only_stepped=True)
    return limits


# What is tried after `allow_for_rounding`, in this order, before a result fails. Each step builds on the last.
WIDENING_STEPS: tuple[Callable[[Solution, AnswerLimits], AnswerLimits], ...] = (
    allow_for_tf32_truncation,
    allow_for_fp8_accumulation,
    allow_for_other_incoming_gradients,
    allow_for_summation,
    allow_for_discontinuities,
    allow_for_neighbouring_steps,
)


def _is_judged_by_steps(yardstick: torch.Tensor, looseness: float) -> bool:
    """Return whether a result is judged by which discrete values it may take, and not by the size of its error.

    `yardstick` is the reference's result in the case's dtypes. Integers, booleans and floats of at most 8 bits are
    judged so, except 8-bit floats whose limits the manifest multiplies by a `looseness` above 1.
    """
    if not (yardstick.is_floating_point() or yardstick.is_complex()):
        return True
    # Steps cannot be multiplied, so narrow floats that the manifest loosens are judged as wide ones are.
    is_loosened = looseness > 1 and yardstick.dtype != PACKED_FP4
    return is_eight_bit_float(yardstick.dtype) and not is_loosened


def _nudge_size(solution: Solution) -> float:
    """Return the relative size of the perturbation with which the reference is searched for discontinuities."""
    reference = solution.reference
    return reference.eps * (_NUDGE_IN_EPS_IN_FP32 if reference.is_full_precision else _NUDGE_IN_EPS)


def _run_nudged(
    solution: Solution, limits: AnswerLimits, run: int, size: float, keeps_ties: bool = False
) -> tuple[Observation, AnswerLimits]:
    """Run the reference with its inputs and arithmetic perturbed by a relative `size`, and its ties broken at random.

    Return its results, and `limits` widened by how far that moved the scores of its top-k and sort calls. `run` seeds
    the noise, and with `keeps_ties` equal values move alike.
    """
    reference = solution.reference
    tie_breaker = RandomTieBreaker(run, underflow_threshold(reference.coarsest_dtype))
    modes = [tie_breaker] if solution.makes_selections else []
    fp8_error_scale = _NUDGE_IN_EPS * size / _nudge_size(solution) if limits.allows_for_fp8 else 0.0
    noisy = reference.compute_noisy(
        run, size, *modes, perturbs_inputs=True, fp8_error_scale=fp8_error_scale, keeps_ties=keeps_ties
    )
    # Inputs that are compared as they are have exact ties only.
    return noisy.results, limits.with_scores(tie_breaker.selections, only_computed=True)

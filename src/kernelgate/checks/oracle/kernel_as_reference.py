"""Uses a kernel's own first call as the reference of an operator that has none.

The checks compare the kernel's later calls with that call. In a gate this is also the base as reference: a worker of
the base makes the first call, and judges the head's results by it.
"""

from functools import cached_property
from typing import Self

import torch

from ...harness.blame import ProjectError
from ...harness.guards import FillBytes
from ...harness.inputs import Inputs
from ...harness.subject import Subject
from ..call import KernelCall
from .observation import Observation, Tensors, are_bitwise_equal, is_expanded, is_wide_float
from .reference import NoisyRun, Reference, RunContext
from .rounding import Jitter
from .ties import ForcedIndices


def make_reference(
    subject: Subject,
    inputs: Inputs,
    incoming: Tensors | None = None,
    variation: str = "",
    forced_indices: ForcedIndices | None = None,
) -> Reference:
    """Return a `Reference` that computes the expected results for these inputs, using the kernel itself if need be.

    The kernel stands in if the test case in `subject` has no reference function. `incoming` holds the outputs'
    gradients, `variation` says for messages how the inputs were varied, and `forced_indices` replace the results of the
    reference's top-k and sort calls.
    """
    reference_class = Reference if subject.case.has_reference else _KernelAsReference
    return reference_class(subject, inputs, incoming, variation, forced_indices)


class _KernelAsReference(Reference):
    """A kernel in the role of its own reference.

    No dispatch mode can look into a kernel's rounding, so each result is taken to be off by a step of its usual size.
    """

    def compute_yardstick(self, *contexts: RunContext) -> Observation:
        """Return the results of the kernel's first call. `contexts` are not used."""
        return self._first_results

    def compute_truth(self, *contexts: RunContext) -> Observation:
        """Return the results of the kernel's first call, as nothing more exact exists. `contexts` are not used."""
        return self._first_results

    def compute_noisy(
        self,
        run: int,
        eps: float,
        *contexts: RunContext,
        perturbs_inputs: bool = False,
        fp8_error_scale: float = 0.0,
        keeps_ties: bool = False,
    ) -> NoisyRun:
        """Return the results of a kernel that is its own reference, with relative noise `eps` to imitate rounding.

        Below the case's machine epsilon they stay as they are, and at it they are perturbed directly. Above it, the
        kernel is called on perturbed inputs. `run` seeds the noise, and with `keeps_ties` equal values move alike. The
        other parameters are not used.
        """
        jitter = Jitter(eps, self._noise_generator(run), keeps_ties)
        if eps < self.eps:
            return NoisyRun(self._first_results)
        if eps == self.eps:
            return NoisyRun({name: _perturb_result(tensor, jitter) for name, tensor in self._first_results.items()})
        # What a race does must not be taken for the response to a nudge.
        if not self._is_repeatable:
            return NoisyRun({})
        nudged = self._inputs.copy().map_tensors(lambda _, tensor: _perturb_input(tensor, jitter))
        return NoisyRun(
            self._subject.try_reference("nudged inputs", lambda: self._call_kernel(nudged, FillBytes())) or {}
        )

    def with_incoming_shuffled(self, seed: int) -> Self:
        """Return this object unchanged, where a real reference would return a copy with shuffled output gradients.

        A kernel that stands in for its reference has its rounding error estimated from its first call alone.
        """
        return self

    @cached_property
    def _first_results(self) -> Observation:
        """The outputs and gradients of the kernel's first call, which is made with guard zones if it can be."""
        try:
            return self._call_kernel(self._inputs, FillBytes())
        except ProjectError as raised:
            if raised.is_fatal:
                raise
            return self._call_kernel(self._inputs, None)  # the guards may be what made it raise

    @cached_property
    def _is_repeatable(self) -> bool:
        """Whether a second call of the kernel gives the same bits as its first."""
        again = (
            self._subject.try_reference("the same inputs", lambda: self._call_kernel(self._inputs, FillBytes())) or {}
        )
        return all(are_bitwise_equal(tensor, again.get(name)) for name, tensor in self._first_results.items())

    def _call_kernel(self, inputs: Inputs, fills: FillBytes | None) -> Observation:
        """Run the kernel forward and backward with the case's seed, and return its outputs and gradients.

        `fills` gives the bytes to put around its tensors and in its fresh allocations, or is None for a plain call.
        """
        self._subject.reseed()
        call = KernelCall(self._subject, inputs, self.incoming, fills).forward()
        self._draw_incoming(call.outputs)
        return call.backward().finish().seen


def _perturb_input(tensor: torch.Tensor, jitter: Jitter) -> torch.Tensor:
    """Apply `jitter` in place to a writable tensor of floats of 16 bits or more. Return any other unchanged."""
    if is_wide_float(tensor) and tensor.numel() and not is_expanded(tensor):
        return jitter.apply_(tensor)
    return tensor


def _perturb_result(tensor: torch.Tensor | None, jitter: Jitter) -> torch.Tensor | None:
    """Return a float result in float64 with random noise added, to imitate its rounding error.

    Each element's noise is the relative error that `jitter` draws, times the sum of its own magnitude and the tensor's
    median magnitude. Anything but floats of 16 bits or more is returned unchanged.
    """
    if tensor is None or not is_wide_float(tensor) or not tensor.numel():
        return tensor
    values = tensor.double()
    size = values.abs().nan_to_num(0, 0)
    # The median, since a mask's huge values say nothing of the others' rounding.
    size = size + size[size > 0].median().nan_to_num()
    return values + jitter.apply_(size.clone()) - size

"""Makes one call of the kernel, forward and backward, on its own copies of the tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Self

import torch

from ..harness.blame import Opaque, acting, context_works, describe
from ..harness.guards import Fills, Guards
from ..harness.inputs import Inputs
from ..harness.nested import judged_tensors
from ..harness.subject import Subject
from .oracle.observation import Observation, Tensors, copy_forward_results, fit_incoming_gradients, gradients

# Before an output's name, this names the gradient that arrives there.
INCOMING_PREFIX = "the gradient of "


class Call:
    """One call of the kernel, made by `forward()`, then perhaps `backward()`, and then `finish()`.

    Creating it copies the inputs. With `fills`, guard zones that hold those bytes surround each tensor.
    """

    def __init__(self, subject: Subject, inputs: Inputs, incoming: Tensors, fills: Fills | None) -> None:
        self._subject = subject
        self.guards = Guards(subject.device, fills) if fills else None
        # The originals, which the kernel never sees.
        self.given = inputs
        self.given_incoming = incoming
        # The copies that the kernel gets, and may change.
        self.inputs = self._copy_inputs(inputs)
        self.incoming: Tensors = {}
        # The very tensors that the kernel returned, until `finish`.
        self.outputs: Tensors = {}
        self._gradients: Observation = {}
        # Copies of its outputs, written arguments and gradients.
        self.seen: Observation = {}
        self.stray_writes: list[str] = []
        self.stray_reads: list[str] = []

    def forward(self, just_before: Callable[[Tensors], None] = lambda _: None) -> Self:
        """Run the forward pass, and copy its results. `just_before` is given the tensors that the kernel will get."""
        with acting("kernel"):
            call_kernel = self._subject.bind(self.inputs)
            just_before(self.inputs.tensors)
            with self.guards or nullcontext():
                returned = call_kernel()
            with _report_unreadable_results():
                self.outputs = judged_tensors(returned)
                self.seen = copy_forward_results(self.outputs, self.inputs, self._subject.operator.mutates)
        return self

    def backward(self, retain_graph: bool = False, just_before: Callable[[Tensors], None] = lambda _: None) -> Self:
        """Run the backward pass, and copy its results. `just_before` is given the incoming gradients."""
        fitted = fit_incoming_gradients(self.given_incoming, self.outputs)
        labelled = {INCOMING_PREFIX + name: gradient for name, gradient in fitted.items()}
        copies = self._copy_inputs(Inputs(labelled, positional=False)).values
        self.incoming = {name.removeprefix(INCOMING_PREFIX): gradient for name, gradient in copies.items()}
        with acting("kernel"):
            just_before(self.incoming)
            with self.guards or nullcontext():
                self._gradients = gradients(self.outputs, self.inputs, self.incoming, retain_graph)
            # Copied at once, as the stream that is waiting for them would read them.
            self.seen = self.seen | {
                name: None if gradient is None else gradient.clone() for name, gradient in self._gradients.items()
            }
        return self

    def finish(self) -> Self:
        """Inspect the guard zones for stray writes and reads, and let go of the tensors that the kernel returned."""
        if self.guards:
            results = {name: gradient for name, gradient in self._gradients.items() if gradient is not None}
            self.stray_writes, self.stray_reads = self.guards.release({**results, **self.outputs})
        self.outputs, self._gradients = {}, {}
        return self

    def _copy_inputs(self, inputs: Inputs) -> Inputs:
        """Copy tensors to fresh memory, between guard zones if this call has them."""
        return inputs.copy(self.guards.clone if self.guards else None)


@contextmanager
def _report_unreadable_results() -> Iterator[None]:
    """Turn kernelgate's own errors in reading a result into `Opaque`, so that they are not blamed on the kernel."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError, AttributeError, BufferError) as error:
        if isinstance(error, torch.OutOfMemoryError) or not context_works():
            raise
        raise Opaque(f"kernelgate cannot read what the kernel returned: {describe(error)}") from None

"""Makes one call of the kernel, forward and backward, on its own copies of the tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Self

from ..harness.blame import OpaqueResult, describe_exception, is_device_working, is_out_of_memory, running_code_of
from ..harness.guards import FillBytes, Guards
from ..harness.inputs import Inputs
from ..harness.nested import judged_tensors
from ..harness.subject import Subject
from .oracle.observation import Observation, Tensors, compute_gradients, copy_forward_results, fit_incoming_gradients

# Before an output's name, this names the gradient that arrives there.
INCOMING_PREFIX = "the gradient of "


class KernelCall:
    """One call of the kernel, made by `forward()`, then perhaps `backward()`, and then `finish()`.

    Creating it copies the inputs. With `fills`, guard zones that hold those bytes surround each tensor.
    """

    def __init__(self, subject: Subject, inputs: Inputs, incoming: Tensors, fills: FillBytes | None) -> None:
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
        """Run the kernel's forward pass, keep copies of its results, and return this call.

        `just_before` is a callback that gets the input tensors right before the kernel does.
        """
        with running_code_of("kernel"):
            call_kernel = self._subject.bind(self.inputs)
            just_before(self.inputs.tensors)
            with self.guards or nullcontext():
                returned = call_kernel()
            with _report_unreadable_results():
                self.outputs = judged_tensors(returned)
                self.seen = copy_forward_results(self.outputs, self.inputs, self._subject.operator.mutates)
        return self

    def backward(self, retain_graph: bool = False, just_before: Callable[[Tensors], None] = lambda _: None) -> Self:
        """Run the kernel's backward pass, keep copies of the gradients, and return this call.

        `just_before` is a callback that gets the outputs' gradients right before the backward pass does.
        """
        fitted = fit_incoming_gradients(self.given_incoming, self.outputs)
        labelled = {INCOMING_PREFIX + name: gradient for name, gradient in fitted.items()}
        copies = self._copy_inputs(Inputs(labelled, positional=False)).values
        self.incoming = {name.removeprefix(INCOMING_PREFIX): gradient for name, gradient in copies.items()}
        with running_code_of("kernel"):
            just_before(self.incoming)
            with self.guards or nullcontext():
                self._gradients = compute_gradients(self.outputs, self.inputs, self.incoming, retain_graph)
            # Copied at once, as the stream that is waiting for them would read them.
            self.seen = self.seen | {
                name: None if gradient is None else gradient.clone() for name, gradient in self._gradients.items()
            }
        return self

    def finish(self) -> Self:
        """End the call: record any out-of-bounds writes and reads, drop the returned tensors, and return this call.

        Such accesses show in the guard zones, the padding around each tensor. The copies of the results are kept.
        """
        if self.guards:
            results = {name: gradient for name, gradient in self._gradients.items() if gradient is not None}
            self.stray_writes, self.stray_reads = self.guards.release({**results, **self.outputs})
        self.outputs, self._gradients = {}, {}
        return self

    def _copy_inputs(self, inputs: Inputs) -> Inputs:
        """Return the inputs copied to fresh memory, padded to catch out-of-bounds access if this call does that."""
        return inputs.copy(self.guards.clone if self.guards else None)


@contextmanager
def _report_unreadable_results() -> Iterator[None]:
    """Turn kernelgate's own errors in reading a result into `OpaqueResult`, so that the kernel is not blamed."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError, AttributeError, BufferError) as error:
        if is_out_of_memory(error) or not is_device_working():
            raise
        raise OpaqueResult(f"kernelgate cannot read what the kernel returned: {describe_exception(error)}") from None

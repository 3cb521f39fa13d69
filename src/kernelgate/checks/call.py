"""One call of the kernel, forward and backward, on copies of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Self

import torch

from ..harness.blame import Opaque, acting, context_works, describe
from ..harness.guards import Fills, Guards
from ..harness.inputs import Inputs
from ..harness.nested import judged_tensors
from ..harness.subject import Subject
from .oracle.observation import Observation, Tensors, fitted, gradients, snapshot

# Before an output's name, it names the gradient that arrives there.
INCOMING = "the gradient of "


class Call:
    """Without `fills` there are no guards."""

    def __init__(self, subject: Subject, inputs: Inputs, incoming: Tensors, fills: Fills | None) -> None:
        self._subject = subject
        self.guards = Guards(subject.device, fills) if fills else None
        self.given, self.given_incoming = inputs, incoming
        self.inputs = self._copy(inputs)
        self.incoming: Tensors = {}
        self.outputs: Tensors = {}
        self._gradients: Observation = {}
        self.seen: Observation = {}
        self.stray_writes: list[str] = []
        self.stray_reads: list[str] = []

    def forward(self, just_before: Callable[[Tensors], None] = lambda _: None) -> Self:
        """Run the forward pass. `just_before` is given the tensors that the kernel is about to get."""
        with acting("kernel"):
            call = self._subject.bind(self.inputs)
            just_before(self.inputs.tensors)
            with self.guards or nullcontext():
                returned = call()
            with _reading_results():
                self.outputs = judged_tensors(returned)
                self.seen = snapshot(self.outputs, self.inputs, self._subject.operator.mutates)
        return self

    def backward(self, retain: bool = False, just_before: Callable[[Tensors], None] = lambda _: None) -> Self:
        named = {INCOMING + name: each for name, each in fitted(self.given_incoming, self.outputs).items()}
        copies = self._copy(Inputs(named, positional=False)).values
        self.incoming = {name.removeprefix(INCOMING): each for name, each in copies.items()}
        with acting("kernel"):
            just_before(self.incoming)
            with self.guards or nullcontext():
                self._gradients = gradients(self.outputs, self.inputs, self.incoming, retain)
            # Copied at once, as the stream that is waiting for them would read them.
            self.seen = self.seen | {name: None if it is None else it.clone() for name, it in self._gradients.items()}
        return self

    def finish(self) -> Self:
        if self.guards:
            results = {name: each for name, each in self._gradients.items() if each is not None}
            self.stray_writes, self.stray_reads = self.guards.release({**results, **self.outputs})
        self.outputs, self._gradients = {}, {}
        return self

    def _copy(self, inputs: Inputs) -> Inputs:
        return inputs.copy(self.guards.clone if self.guards else None)


@contextmanager
def _reading_results() -> Iterator[None]:
    """Keep kernelgate's own trouble with a result from being taken for the kernel's."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError, AttributeError, BufferError) as error:
        if isinstance(error, torch.OutOfMemoryError) or not context_works():
            raise
        raise Opaque(f"kernelgate cannot read what the kernel returned: {describe(error)}") from None

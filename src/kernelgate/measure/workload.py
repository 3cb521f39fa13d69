"""The call that is timed, kept apart from all that must not be."""

import random
import secrets
from collections.abc import Iterable, Iterator

import torch

from ..backends.base import Call
from ..harness.blame import begin_another_call
from ..harness.inputs import Inputs
from ..harness.nested import output_tensors
from ..harness.subject import INCOMING_GRADIENT, Subject

# Where its buffers happen to lie moves a small kernel's time by up to 3%, so the calls rotate over many.
_COPIES_WITHIN_BYTES = {16: 256 << 20, 8: 512 << 20, 4: 2 << 30, 2: 2 << 30}
_LARGEST_RESULT_HELD = 64 << 20
_LARGEST_SPACER = 32 << 20


class NoGradients(Exception):
    """There is no backward pass to time."""


class Workload:
    def __init__(self, subject: Subject, inputs: Inputs, rotating: bool = True) -> None:
        self._rotating = rotating and subject.backend.timer is not None
        self._backend = subject.backend
        count = 1
        if self._rotating:
            count = next((n for n, limit in _COPIES_WITHIN_BYTES.items() if n * inputs.stored_bytes <= limit), 1)
            # Unseeded: a process that confirms another's finding must not repeat its layout.
            self._spacer = torch.empty(secrets.randbelow(_LARGEST_SPACER), dtype=torch.int8, device=subject.device)
        self._copies = [_Copy(subject, each) for each in [inputs, *(inputs.copy() for _ in range(count - 1))]]
        self._order = _shuffled_for_ever(self._copies, random.Random(subject.seed))

    def warm_up(self) -> None:
        """Compile, autotune, and touch every buffer."""
        before = self._backend.allocated_bytes()
        result = self._copies[0].prepare()()
        holds = self._rotating and self._backend.allocated_bytes() - before <= _LARGEST_RESULT_HELD
        del result
        for copy in self._copies if self._rotating else []:
            copy.holds_result = holds
            copy.prepare()()

    def prepare(self) -> Call:
        """Do the untimed part of the next call, and return the timed part."""
        begin_another_call()
        return next(self._order).prepare()


class _Copy:
    def __init__(self, subject: Subject, inputs: Inputs) -> None:
        self._mode = subject.case.mode
        # Results that were let go at once would all be given the same memory.
        self.holds_result = False
        self._held: list[object] = []
        written = inputs.tensors_of(subject.written_arguments).values()
        self._originals = [(tensor.detach(), tensor.detach().clone()) for tensor in written]
        self._forward = subject.bind(inputs)
        if self._mode == "forward":
            return
        outputs = self._differentiable(self._forward())
        if not outputs:
            raise NoGradients
        # Found in the graph, so that the parameters of a module made in set-up count too.
        self._leaves = leaves_below(outputs)
        make = torch.ones_like if subject.case.grad_output == "ones" else torch.randn_like
        subject.reseed()
        self._incoming = [make(output, memory_format=torch.contiguous_format) for output in outputs]
        if INCOMING_GRADIENT in subject.operator.destroys:
            self._originals += [(gradient, gradient.clone()) for gradient in self._incoming]

    def prepare(self) -> Call:
        self._held.clear()
        for tensor, original in self._originals:
            tensor.copy_(original)
        if self._mode == "forward":
            return lambda: self._hold(self._forward())
        if self._mode == "full":
            return lambda: self._backward(self._differentiable(self._forward()))
        # A new graph each time: a retained one is refused by torch.compile, and wrong after in-place gradients.
        outputs = self._differentiable(self._forward())
        return lambda: self._backward(outputs)

    def _backward(self, outputs: list[torch.Tensor]) -> object:
        self._hold(outputs)
        # Unlike backward(), grad() accumulates nothing.
        return self._hold(torch.autograd.grad(outputs, self._leaves, self._incoming, allow_unused=True))

    def _hold(self, result: object) -> object:
        if self.holds_result:
            self._held.append(result)
        return result

    @staticmethod
    def _differentiable(returned: object) -> list[torch.Tensor]:
        outputs = [returned] if isinstance(returned, torch.Tensor) else output_tensors(returned).values()
        return [output for output in outputs if output.requires_grad]


def leaves_below(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    pending = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    visited, found = set(), []
    while pending:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending += [below for below, _ in node.next_functions if below is not None]
    return found


def _shuffled_for_ever(copies: list[_Copy], rng: random.Random) -> Iterator[_Copy]:
    while True:
        yield from rng.sample(copies, len(copies))

"""The call that is timed, kept apart from all that must not be."""

import random
from collections.abc import Callable, Iterable, Iterator

import torch

from ..harness.inputs import Inputs
from ..harness.nested import output_tensors
from ..harness.subject import INCOMING_GRADIENT, Subject

# Where a buffer happens to lie moves a kernel's time, so the calls rotate over several.
_MOST_COPIES = 4
_BYTES_FOR_COPIES = 2 << 30

Call = Callable[[], object]


class NoGradients(Exception):
    """There is no backward pass to time."""


class Workload:
    def __init__(self, subject: Subject, inputs: Inputs, most_copies: int = _MOST_COPIES) -> None:
        count = min(max(_BYTES_FOR_COPIES // max(inputs.stored_bytes, 1), 1), most_copies)
        copies = [inputs, *(inputs.copy() for _ in range(count - 1 if subject.device.type == "cuda" else 0))]
        self._copies = [_Copy(subject, each) for each in copies]
        self._order = _shuffled_for_ever(self._copies, random.Random(subject.seed))

    def warm_up(self) -> None:
        """Compile, autotune, and touch every buffer."""
        for copy in self._copies:
            copy.prepare()()

    def prepare(self) -> Call:
        """Do the untimed part of the next call, and return the timed part."""
        return next(self._order).prepare()


class _Copy:
    def __init__(self, subject: Subject, inputs: Inputs) -> None:
        self._mode = subject.case.mode
        written = inputs.tensors_of(subject.written_arguments).values()
        self._originals = [(tensor.detach(), tensor.detach().clone()) for tensor in written]
        self._forward = subject.bind(inputs)
        if self._mode == "forward":
            return
        outputs = self._differentiable(self._forward())
        if not outputs:
            raise NoGradients
        # Found in the graph, so that the parameters of a module made in set-up count too.
        self._leaves = _leaves_below(outputs)
        make = torch.ones_like if subject.case.grad_output == "ones" else torch.randn_like
        subject.reseed()
        self._incoming = [make(output, memory_format=torch.contiguous_format) for output in outputs]
        if INCOMING_GRADIENT in subject.operator.destroys:
            self._originals += [(gradient, gradient.clone()) for gradient in self._incoming]

    def prepare(self) -> Call:
        for tensor, original in self._originals:
            tensor.copy_(original)
        if self._mode == "forward":
            return self._forward
        if self._mode == "full":
            return lambda: self._backward(self._differentiable(self._forward()))
        # A new graph each time: a retained one is refused by torch.compile, and wrong after in-place gradients.
        outputs = self._differentiable(self._forward())
        return lambda: self._backward(outputs)

    def _backward(self, outputs: list[torch.Tensor]) -> object:
        # Unlike backward(), grad() accumulates nothing.
        return torch.autograd.grad(outputs, self._leaves, self._incoming, allow_unused=True)

    @staticmethod
    def _differentiable(returned: object) -> list[torch.Tensor]:
        outputs = [returned] if isinstance(returned, torch.Tensor) else output_tensors(returned).values()
        return [output for output in outputs if output.requires_grad]


def _leaves_below(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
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

"""Builds the call that is timed for a perf case, and keeps all preparation out of that call."""

import random
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..backends.base import DeviceCall
from ..harness.blame import restart_time_limit
from ..harness.inputs import Inputs, bytes_of
from ..harness.nested import output_tensors
from ..harness.subject import INCOMING_GRADIENT, Subject

# Where its buffers happen to lie moves a small kernel's time by up to 3%, so the calls rotate over many copies.
# This gives the most bytes that each number of copies may take together.
_MAX_BYTES_BY_COPY_COUNT = {16: 256 << 20, 8: 512 << 20, 4: 2 << 30, 2: 2 << 30}
_MAX_KEPT_RESULT_BYTES = 64 << 20
_MAX_SPACER_BYTES = 32 << 20


class NoGradients(Exception):
    """There is no backward pass to time."""


class Workload:
    """Hands out the calls to time for a perf case. If `rotating` on a GPU, they cycle over copies of the inputs."""

    def __init__(self, subject: Subject, inputs: Inputs, rotating: bool = True) -> None:
        """Copy the inputs, and bind the kernel to each copy. Raise NoGradients if a backward pass is missing."""
        self._is_rotating = rotating and subject.backend.timer is not None
        self._backend = subject.backend
        # Those of the first replica, which are the very tensors that were given.
        self.first_inputs = inputs
        copies = [inputs]
        if self._is_rotating:
            count = _choose_copy_count(inputs.stored_bytes)
            # Unseeded: a process that confirms another's finding must not repeat its memory layout.
            self._spacer = torch.empty(secrets.randbelow(_MAX_SPACER_BYTES), dtype=torch.int8, device=subject.device)
            copies += [inputs.copy() for _ in range(count - 1)]
        self._replicas = [_Replica.set_up(subject, copy) for copy in copies]
        self._order = _cycle_in_random_order(self._replicas, random.Random(subject.seed))

    def warm_up(self) -> None:
        """Make untimed calls, so that the kernel is compiled and autotuned and every buffer has been touched."""
        allocated_before = self._backend.allocated_bytes()
        result = self._replicas[0].prepare()()
        if not self._is_rotating:
            return
        keeps_results = self._backend.allocated_bytes() - allocated_before <= _MAX_KEPT_RESULT_BYTES
        del result
        for replica in self._replicas:
            replica.keeps_results = keeps_results
            replica.prepare()()

    def prepare(self) -> DeviceCall:
        """Get the next benchmark call of the kernel ready, and return it as a function without parameters to be timed.

        The preparation, which must not be timed, picks a copy of the inputs and restores what the last call overwrote.
        """
        restart_time_limit()
        return next(self._order).prepare()

    def prepare_first(self, values: Inputs | None = None) -> DeviceCall:
        """Get a call on the first copy of the inputs ready, which then holds the `values`, if any are given.

        They are written past torch's version counters, as another kernel would write them.
        """
        restart_time_limit()
        call = self._replicas[0].prepare()
        if values is not None and values is not self.first_inputs:
            for name, tensor in self.first_inputs.tensors.items():
                bytes_of(tensor.untyped_storage()).copy_(bytes_of(values.tensors[name].untyped_storage()))
        return call


class _Replica:
    """The kernel bound to one copy of the inputs, with what it takes to repeat the call."""

    def __init__(
        self, mode: str | None, forward: DeviceCall, originals: list[tuple[torch.Tensor, torch.Tensor]]
    ) -> None:
        self._mode = mode
        self._forward = forward
        # Each tensor that a call overwrites, with a copy of its first contents.
        self._originals = originals
        self._leaves: list[torch.Tensor] = []
        self._incoming: list[torch.Tensor] = []
        # Results that were freed at once would all be given the same memory.
        self.keeps_results = False
        self._kept_results: list[object] = []

    @classmethod
    def set_up(cls, subject: Subject, inputs: Inputs) -> "_Replica":
        """Return an object that can call the test case's kernel on `inputs` again and again, for timing.

        It saves a copy of the tensors that the kernel overwrites, to restore them between calls. If a backward pass is
        timed, it also makes the output gradients to feed into it.
        """
        written = inputs.tensors_of(subject.written_arguments).values()
        originals = [(tensor.detach(), tensor.detach().clone()) for tensor in written]
        replica = cls(subject.case.mode, subject.bind(inputs), originals)
        if subject.case.mode != "forward":
            replica._set_up_backward(subject)
        return replica

    def prepare(self) -> DeviceCall:
        """Restore what the last call overwrote, and return the call to time: forward, backward or both."""
        self._kept_results.clear()
        for tensor, original in self._originals:
            tensor.copy_(original)
        if self._mode == "forward":
            return lambda: self._keep_alive(self._forward())
        if self._mode == "full":
            return lambda: self._backward(_differentiable_outputs(self._forward()))
        # A new graph each time: a retained one is refused by torch.compile, and wrong after in-place gradients.
        outputs = _differentiable_outputs(self._forward())
        return lambda: self._backward(outputs)

    def _set_up_backward(self, subject: Subject) -> None:
        """Run the forward pass once, to find the tensors that get gradients and to make the incoming gradients."""
        outputs = _differentiable_outputs(self._forward())
        if not outputs:
            raise NoGradients
        # Found in the graph, so that the parameters of a module made in set-up count too.
        self._leaves = find_autograd_leaves(outputs)
        self._incoming = make_incoming_gradients(subject, outputs)
        if INCOMING_GRADIENT in subject.operator.destroys:
            self._originals += [(gradient, gradient.clone()) for gradient in self._incoming]

    def _backward(self, outputs: list[torch.Tensor]) -> object:
        """Run the backward pass from these outputs, and return the gradients."""
        self._keep_alive(outputs)
        # Unlike backward(), grad() accumulates nothing.
        return self._keep_alive(torch.autograd.grad(outputs, self._leaves, self._incoming, allow_unused=True))

    def _keep_alive(self, result: object) -> object:
        """Return `result`, after storing a reference to it until the next call if `self.keeps_results` is set.

        Otherwise each timed call's result would be freed at once, and all of them would be given the same memory.
        """
        if self.keeps_results:
            self._kept_results.append(result)
        return result


def make_incoming_gradients(subject: Subject, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return a gradient to feed into each output: ones if the case asks for them, or else seeded random values."""
    make = torch.ones_like if subject.case.grad_output == "ones" else torch.randn_like
    subject.reseed()
    return [make(output, memory_format=torch.contiguous_format) for output in outputs]


def find_autograd_leaves(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the leaf tensors that would get a gradient in a backward pass from these outputs."""
    return [node.variable for node in walk_autograd_graph(outputs) if hasattr(node, "variable")]


def walk_autograd_graph(outputs: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Yield each node that a backward pass from these outputs would run, once."""
    pending = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    visited = set()
    while pending:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            yield node
            pending += [next_node for next_node, _ in node.next_functions if next_node is not None]


def _differentiable_outputs(returned: object) -> list[torch.Tensor]:
    """Return the tensors in a kernel's result that require a gradient."""
    outputs = [returned] if isinstance(returned, torch.Tensor) else output_tensors(returned).values()
    return [output for output in outputs if output.requires_grad]


def _choose_copy_count(input_bytes: int) -> int:
    """Return how many copies of inputs of this size the timed calls rotate over, from 16 for small ones down to 1."""
    for count, max_bytes in _MAX_BYTES_BY_COPY_COUNT.items():
        if count * input_bytes <= max_bytes:
            return count
    return 1


def _cycle_in_random_order(replicas: list[_Replica], rng: random.Random) -> Iterator[_Replica]:
    """Yield the items of `replicas` without end, in a new random order on each pass.

    Each is the kernel bound to its own copy of the inputs, so that timed calls rotate over places in memory.
    """
    while True:
        yield from rng.sample(replicas, len(replicas))

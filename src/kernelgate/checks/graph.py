"""A call that is captured in a CUDA graph, and replayed with other values in the same tensors."""

import torch

from ..harness.blame import Raised, acting, describe, during
from ..harness.inputs import Inputs, bytes_of
from ..harness.nested import judged_tensors, leaves
from ..records.result import Finding, Reason
from .oracle.observation import identical, snapshot
from .state import OTHER_SEED, layouts_of
from .trial import Fault, NotApplicable, Trial


def check(trial: Trial) -> list[Fault | Finding]:
    subject, graphs = trial.subject, trial.subject.backend.graphs
    if not graphs:
        raise NotApplicable("graphs need a GPU")
    if trial.answer.is_random:
        raise NotApplicable("a replay draws other random numbers")
    held = trial.inputs.replacing(lambda _, tensor: tensor.detach()).copy()
    other = _other_values(trial)
    with torch.no_grad():
        with during(circumstance="before it is captured"):
            expected = trial.begin(other, {}, fills=None).forward().finish().seen
        try:
            with during(circumstance="while it is captured"), acting("kernel"):
                replay, returned = graphs.capture(subject.bind(held))
        except Raised as raised:
            if raised.ends_the_case:
                raise
            why = describe(raised.error).splitlines()[0][:100]
            return [
                Finding(
                    "graph",
                    "skipped",
                    f"it cannot be captured in a CUDA graph: {why}",
                    kind="uncaptured",
                    reason=Reason.NOT_APPLICABLE,
                )
            ]
        with during(circumstance=(how := "replayed from a graph with other values")), acting("kernel"):
            for name, tensor in held.tensors.items():
                bytes_of(tensor.untyped_storage()).copy_(bytes_of(other.tensors[name].untyped_storage()))
            replay()
            seen = snapshot(judged_tensors(returned), held, subject.operator.mutates)
    if all(identical(tensor, seen.get(name)) for name, tensor in expected.items()):
        return []
    answer = trial.answer_if_defined("the values of a replay", other, {})
    if answer and (detail := "; ".join(each.detail for each in answer.judge(seen, expected.keys()) if each.kind)):
        advice = "a graph keeps whatever the wrapper worked out on the host, and misses work on other streams"
        return [Fault("wrong when replayed from a graph", f"{how}, {detail}\n  {advice}")]
    return []


def _other_values(trial: Trial) -> Inputs:
    """Make inputs that a graph may be replayed with: another seed's, if only the device's values differ in those."""
    subject, own = trial.subject, trial.inputs.replacing(lambda _, tensor: tensor.detach())
    other = subject.with_seed(subject.seed + OTHER_SEED).make_inputs().replacing(lambda _, tensor: tensor.detach())
    if layouts_of(other) == layouts_of(own) and _on_the_host(other, trial) == _on_the_host(own, trial):
        return other
    own = own.copy()
    for tensor in own.tensors.values():
        if (
            tensor.is_floating_point()
            and tensor.element_size() > 1
            and tensor.device == subject.device
            and 0 not in tensor.stride()
        ):
            tensor.mul_(0.75)
    return own


def _on_the_host(inputs: Inputs, trial: Trial) -> list[object]:
    values = [leaf for name, value in inputs.values.items() for _, leaf in leaves(value, name)]
    values = [it for it in values if not isinstance(it, torch.Tensor) or it.device != trial.subject.device]
    return [each.tolist() if isinstance(each, torch.Tensor) else repr(each) for each in values]

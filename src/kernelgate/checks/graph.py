"""The `graph` check: captures a call in a CUDA graph, and replays it with other values in the same tensors."""

from collections.abc import Iterator

import torch

from ..harness.blame import ProjectError, describe_exception, error_context, running_code_of
from ..harness.inputs import Inputs, bytes_of
from ..harness.nested import judged_tensors, leaves
from ..records.faults import FaultKind
from ..records.result import Finding, Reason
from ..shortening import first_line, shorten
from .oracle.judgement import describe_faults
from .oracle.observation import Observation, are_bitwise_equal, copy_forward_results, is_expanded, is_wide_float
from .state import have_same_layouts, make_other_inputs
from .trial import Fault, NotApplicable, Trial

_REPLAYED = "replayed from a graph with other values"


def check(trial: Trial) -> list[Fault | Finding]:
    """Capture the kernel in a CUDA graph, replay it on new input values, and return a list of what went wrong.

    The list holds a fault if the replay is wrong, or a skipped finding if the call cannot be captured.
    """
    subject, graphs = trial.subject, trial.subject.backend.graphs
    if not graphs:
        raise NotApplicable("graphs need a GPU")
    if trial.answer.is_random:
        raise NotApplicable("a replay draws other random numbers")
    captured_inputs = _detach_all(trial.inputs).copy()
    replay_inputs = _make_replay_inputs(trial)
    with torch.no_grad():
        with error_context(circumstance="before it is captured"):
            eager = trial.prepare_call(replay_inputs, {}, fills=None).forward().finish().seen
        try:
            with error_context(circumstance="while it is captured"), running_code_of("kernel"):
                replay, returned = graphs.capture(subject.bind(captured_inputs))
        except ProjectError as raised:
            if raised.is_fatal:
                raise
            return [_make_uncaptured_finding(raised.error)]
        with error_context(circumstance=_REPLAYED), running_code_of("kernel"):
            for name, tensor in captured_inputs.tensors.items():
                bytes_of(tensor.untyped_storage()).copy_(bytes_of(replay_inputs.tensors[name].untyped_storage()))
            replay()
            replayed = copy_forward_results(judged_tensors(returned), captured_inputs, subject.operator.mutates)
    return list(_judge_replay(trial, replay_inputs, eager, replayed))


def _make_uncaptured_finding(error: BaseException) -> Finding:
    """Return the skipped finding of a kernel that raised `error` while a CUDA graph was capturing it."""
    message = f"it cannot be captured in a CUDA graph: {shorten(first_line(describe_exception(error)), 100)}"
    return Finding("graph", "skipped", message, kind=FaultKind.UNCAPTURED, reason=Reason.NOT_APPLICABLE)


def _judge_replay(trial: Trial, inputs: Inputs, eager: Observation, replayed: Observation) -> Iterator[Fault]:
    """Yield a fault if a replay's results differ from an eager call's on the same inputs, and are wrong."""
    if all(are_bitwise_equal(tensor, replayed.get(name)) for name, tensor in eager.items()):
        return
    answer = trial.compute_varied_answer("the values of a replay", inputs, {})
    if answer is None:
        return
    if detail := describe_faults(answer.judge(replayed, eager.keys())):
        advice = "a graph keeps whatever the wrapper worked out on the host, and misses work on other streams"
        yield Fault(FaultKind.WRONG_IN_GRAPH, f"{_REPLAYED}, {detail}\n  {advice}")


def _make_replay_inputs(trial: Trial) -> Inputs:
    """Make new inputs for replaying a CUDA graph, which differ from the test case's only in the values on the device.

    They are generated with another seed if that changes nothing else. Otherwise the case's own floats are scaled.
    """
    device = trial.subject.device
    own = _detach_all(trial.inputs)
    other = _detach_all(make_other_inputs(trial.subject))
    if have_same_layouts(other, own) and _list_host_values(other, device) == _list_host_values(own, device):
        return other
    scaled = own.copy()
    for tensor in scaled.tensors.values():
        if is_wide_float(tensor) and tensor.device == device and not is_expanded(tensor):
            tensor.mul_(0.75)
    return scaled


def _detach_all(inputs: Inputs) -> Inputs:
    """Return the inputs with every tensor detached, so that none needs a gradient."""
    return inputs.map_values(lambda _, tensor: tensor.detach())


def _list_host_values(inputs: Inputs, device: torch.device) -> list[object]:
    """List, in a form that `==` can compare, every value among the inputs that is not a tensor on `device`."""
    values: list[object] = []
    for name, argument in inputs.values.items():
        for _, leaf in leaves(argument, name):
            if not isinstance(leaf, torch.Tensor):
                values.append(repr(leaf))
            elif leaf.device != device:
                values.append(leaf.tolist())
    return values

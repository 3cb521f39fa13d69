"""The accuracy check on functions and arguments that no manifest names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..harness.blame import Raised
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..records.case import Callee, Case, Operator
from ..records.task import Party
from .rig.trial import Trial


class _Given(Subject):
    def __init__(self, functions: Mapping[str, Callable[..., Any]], device: torch.device, tf32: bool) -> None:
        self._functions = functions
        operator = Operator("given", Callee("kernel"), "reference", "")
        super().__init__(Case("given", "correctness", operator, {}, tf32=tf32), device, seed=0)

    def load(self, party: Party, key: str, path: str) -> Callable[..., Any]:
        return self._functions[path]


def objections(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tf32: bool,
) -> list[str]:
    """torch's random state and TF32 switches are left as they were."""

    def spreading(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *values: function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    inputs = Inputs({f"args[{n}]": value for n, value in enumerate(args)} | dict(kwargs), positional=True)
    inputs = inputs.with_data(lambda _, tensor: tensor)
    gpus = list({tensor.device for tensor in inputs.tensors.values() if tensor.is_cuda})
    switches = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    try:
        with torch.random.fork_rng(gpus):
            functions = {"kernel": spreading(kernel), "reference": spreading(reference)}
            trial = Trial(_Given(functions, gpus[0] if gpus else torch.device("cpu"), tf32), inputs, guarded=False)
            if not trial.answer.tolerances:
                return ["there is nothing to compare: the reference returns no tensor"]
            return [f"{each.kind}: {each.detail}" for each in trial.judgements if each.kind]
    except Raised as raised:
        raise raised.error from None
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = switches

"""Ordinary wrappers, references and input makers. Nothing here looks for a bug."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

if not torch.cuda.is_available():  # what old releases ask of a GPU before they launch
    vars(torch.cuda)["get_device_properties"] = lambda device: SimpleNamespace(multi_processor_count=2)
    vars(torch)["hip"] = SimpleNamespace(is_available=lambda: False)


def norm_inputs(shape: list[int], mean: float, deviation: float, grad: bool, **options: Any) -> tuple[Tensor, ...]:
    x = torch.randn(shape, **options) * deviation + mean
    return tuple(
        each.requires_grad_(grad) for each in (x, torch.randn(shape[1], **options), torch.randn(shape[1], **options))
    )


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, 1e-6)


def liger_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(x, weight, bias, 1e-6)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.group_norm(x, 1, weight, bias, 1e-6)


def liger_group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    return LigerGroupNormFunction.apply(x, weight, bias, len(weight), 1, 1e-6)


def loss_inputs(rows: int, classes: int, device: torch.device) -> tuple[Tensor, ...]:
    return torch.randn(rows, classes, device=device, requires_grad=True), torch.randint(classes, (rows,), device=device)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target, reduction="none")


def liger_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    return _loss(LigerCrossEntropyFunction, logits, target, reduction="none")


def fused_inputs(rows: int, classes: int, device: torch.device) -> tuple[Tensor, ...]:
    x, target = loss_inputs(rows, classes, device)
    return torch.randn(classes, classes, device=device, requires_grad=True), x, target


def fused_loss(weight: Tensor, x: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(x @ weight.T, target)


def liger_fused_loss(weight: Tensor, x: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    return _loss(LigerFusedLinearCrossEntropyFunction, x, weight, target)


def _loss(function: Any, *tensors: Tensor, **options: Any) -> Tensor:
    """The order of the options differs between releases."""
    rest = list(inspect.signature(function.forward).parameters.values())[1 + len(tensors) :]
    defaults = {each.name: None if each.default is each.empty else each.default for each in rest}
    return function.apply(*tensors, *(defaults | options).values())[0]

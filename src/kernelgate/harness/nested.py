"""Names and replaces the tensors inside tuples, lists, dicts, dataclasses and modules."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from .blame import Opaque

_PLAIN = (torch.Tensor, int, float, type(None))
# Results that hold no numbers.
_LABELS = (type(None), str, Enum, type, torch.dtype, torch.device, torch.layout, torch.memory_format)
_DEEPEST_OBJECT = 4
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield everything that is not a container, with names such as `output[0]` and `output.loss`."""
    children = _children(value, name)
    if children is None:
        yield name, value
    else:
        for _, child_name, child in children:
            yield from leaves(child, child_name)


def map_leaves(change: Callable[[str, Any], Any], value: Any, name: str) -> Any:
    children = _children(value, name)
    if children is None:
        return change(name, value)
    changed = {key: map_leaves(change, child, child_name) for key, child_name, child in children}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(list(changed.values()))
    duplicate = copy.copy(value)
    if isinstance(value, torch.nn.Module):
        vars(duplicate).update({table: dict(vars(value)[table]) for table in _MODULE_TABLES})
    for key, child in changed.items():
        if isinstance(value, torch.nn.Module):
            vars(duplicate)[key[0]][key[1]] = child  # `setattr` would insist on a Parameter
        elif isinstance(value, dict):
            duplicate[key] = child
        else:
            object.__setattr__(duplicate, key, child)  # the dataclass may be frozen
    return duplicate


def output_tensors(returned: Any) -> dict[str, torch.Tensor]:
    """Name what an operator returned. Numbers and arrays count as tensors, as do those that an object holds."""
    return dict(each for name, value in leaves(returned, "output") for each in _tensors_in(value, name))


def judged_tensors(returned: Any) -> dict[str, torch.Tensor]:
    """Name what an operator returned, and refuse any part of it that would go unjudged."""
    found: dict[str, torch.Tensor] = {}
    for name, value in leaves(returned, "output"):
        if not (tensors := _tensors_in(value, name)) and not isinstance(value, _LABELS):
            advice = "have the kernel and the reference return the tensors in it, through a small wrapper if need be"
            raise Opaque(f"kernelgate cannot look into {name}, which is a {type(value).__name__}; {advice}")
        found.update(tensors)
    return found


def dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0)
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _tensors_in(value: Any, name: str) -> list[tuple[str, torch.Tensor]]:
    if isinstance(value, int | float | complex):
        return [(name, torch.from_numpy(np.array(value)))]
    return list(_held_by(value, name, _DEEPEST_OBJECT))


def _held_by(value: Any, name: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor) and value.is_quantized:
        yield name, value.dequantize()
    elif isinstance(value, torch.Tensor) and _wraps_others(value):
        for part in value.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            yield from _held_by(getattr(value, part), f"{name}.{part}", depth)
    elif isinstance(value, torch.Tensor):
        yield name, dense(value)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        yield name, torch.from_numpy(np.array(value))
    elif hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray):
        yield name, torch.from_dlpack(value)
    elif depth and not isinstance(value, type | ModuleType | FunctionType):
        slots = [slot for kind in type(value).__mro__ for slot in vars(kind).get("__slots__", ())]
        parts = {slot: getattr(value, slot, None) for slot in slots} | getattr(value, "__dict__", {})
        for inner_name, inner in leaves(list(value) if isinstance(value, deque) else parts, name):
            yield from _held_by(inner, inner_name, depth - 1)


def _wraps_others(tensor: torch.Tensor) -> bool:
    """Whether a tensor only stands for others, as a quantised one does for its codes and scales."""
    return hasattr(tensor, "__tensor_flatten__") and not (tensor.is_nested or tensor.requires_grad)


def _children(value: Any, name: str) -> list[tuple[Any, str, Any]] | None:
    if isinstance(value, _PLAIN):
        return None
    if isinstance(value, tuple | list):
        return [(index, f"{name}[{index}]", child) for index, child in enumerate(value)]
    if isinstance(value, dict):
        return [(key, f"{name}.{key}", child) for key, child in value.items()]
    if isinstance(value, torch.nn.Module):
        members = ((table, key, child) for table in _MODULE_TABLES for key, child in vars(value)[table].items())
        return [((table, key), f"{name}.{key}", child) for table, key, child in members]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value)]
        return [(field, f"{name}.{field}", getattr(value, field)) for field in fields]
    return None

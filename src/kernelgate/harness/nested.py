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

from .blame import OpaqueResult
from .torch_internals import MODULE_MEMBER_TABLES

_COMMON_LEAF_TYPES = (torch.Tensor, int, float, type(None))
# Results that hold no numbers, and so need no judging.
_NON_NUMERIC_TYPES = (type(None), str, Enum, type, torch.dtype, torch.device, torch.layout, torch.memory_format)
# How many objects deep an unknown object's attributes are searched for tensors.
_MAX_OBJECT_DEPTH = 4

# The key under which a container holds a child, the child's name, and the child.
_Child = tuple[Any, str, Any]


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield everything inside `value` that is not a container, with names such as `output[0]` and `output.loss`."""
    children = _list_children(value, name)
    if children is None:
        yield name, value
    else:
        for _, child_name, child in children:
            yield from leaves(child, child_name)


def map_leaves(change: Callable[[str, Any], Any], value: Any, name: str) -> Any:
    """Return a copy of a nested container in which each leaf is replaced by `change(leaf_name, leaf)`."""
    children = _list_children(value, name)
    if children is None:
        return change(name, value)
    changed = {key: map_leaves(change, child, child_name) for key, child_name, child in children}
    return _copy_with_children(value, changed)


def output_tensors(returned: Any) -> dict[str, torch.Tensor]:
    """Return by name the tensors in an operator's result, also inside objects. Numbers and arrays become tensors."""
    found: dict[str, torch.Tensor] = {}
    for name, value in leaves(returned, "output"):
        found.update(_leaf_as_tensors(value, name))
    return found


def judged_tensors(returned: Any) -> dict[str, torch.Tensor]:
    """Return by name the tensors in an operator's result, so that they can be compared with the reference's.

    Numbers and arrays become tensors. Raise OpaqueResult for an object in which no tensor is found, since it would
    escape the comparison. Plainly non-numeric values, such as None and strings, are left out.
    """
    found: dict[str, torch.Tensor] = {}
    for name, value in leaves(returned, "output"):
        tensors = _leaf_as_tensors(value, name)
        if not tensors and not isinstance(value, _NON_NUMERIC_TYPES):
            advice = "have the kernel and the reference return the tensors in it, through a small wrapper if need be"
            raise OpaqueResult(f"kernelgate cannot look into {name}, which is a {type(value).__name__}; {advice}")
        found.update(tensors)
    return found


def to_dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return a sparse or nested tensor as an ordinary one, padded with zeros. Return any other as it is."""
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0)
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _leaf_as_tensors(value: Any, name: str) -> list[tuple[str, torch.Tensor]]:
    """Return (name, tensor) pairs for one value in an operator's result that is not a container.

    A number, an array or a tensor gives itself as a tensor. Any other object gives the tensors in its attributes.
    """
    if isinstance(value, int | float | complex):
        return [(name, torch.from_numpy(np.array(value)))]
    return list(_find_tensors(value, name, _MAX_OBJECT_DEPTH))


def _find_tensors(value: Any, name: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a tensor or an array as a named dense tensor. Search any other object's attributes, `depth` levels deep."""
    if isinstance(value, torch.Tensor) and value.is_quantized:
        yield name, value.dequantize()
    elif isinstance(value, torch.Tensor) and _is_wrapper_subclass(value):
        for part in value.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            yield from _find_tensors(getattr(value, part), f"{name}.{part}", depth)
    elif isinstance(value, torch.Tensor):
        yield name, to_dense(value)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        yield name, torch.from_numpy(np.array(value))
    elif hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray):
        yield name, torch.from_dlpack(value)
    elif depth and not isinstance(value, type | ModuleType | FunctionType):
        contents = list(value) if isinstance(value, deque) else _attributes_of(value)
        for inner_name, inner in leaves(contents, name):
            yield from _find_tensors(inner, inner_name, depth - 1)


def _attributes_of(value: object) -> dict[str, Any]:
    """Return an object's attributes by name, from both its slots and its `__dict__`."""
    slots = [slot for cls in type(value).__mro__ for slot in vars(cls).get("__slots__", ())]
    return {slot: getattr(value, slot, None) for slot in slots} | getattr(value, "__dict__", {})


def _is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Return whether a tensor only wraps other tensors, as a quantised one wraps its codes and scales."""
    return hasattr(tensor, "__tensor_flatten__") and not (tensor.is_nested or tensor.requires_grad)


def _list_children(value: Any, name: str) -> list[_Child] | None:
    """Return the key, name and value of each direct child of a container, or None if `value` is not a container."""
    if isinstance(value, _COMMON_LEAF_TYPES):
        return None
    if isinstance(value, tuple | list):
        return [(index, f"{name}[{index}]", child) for index, child in enumerate(value)]
    if isinstance(value, dict):
        return [(key, f"{name}.{key}", child) for key, child in value.items()]
    if isinstance(value, torch.nn.Module):
        children: list[_Child] = []
        for table in MODULE_MEMBER_TABLES:
            children += [((table, key), f"{name}.{key}", child) for key, child in vars(value)[table].items()]
        return children
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value)]
        return [(field, f"{name}.{field}", getattr(value, field)) for field in fields]
    return None


def _copy_with_children(container: Any, children: dict[Any, Any]) -> Any:
    """Return a shallow copy of a tuple, list, dict, dataclass or torch module, with its members replaced.

    `children` maps each index, key or field name to its new value. For a module, a key is a pair of a member table,
    such as `_parameters`, and the name in it.
    """
    if isinstance(container, tuple | list):
        make = getattr(container, "_make", type(container))  # a named tuple has `_make`
        return make(list(children.values()))
    duplicate = copy.copy(container)
    if isinstance(container, torch.nn.Module):
        vars(duplicate).update({table: dict(vars(container)[table]) for table in MODULE_MEMBER_TABLES})
        for (table, key), child in children.items():
            vars(duplicate)[table][key] = child  # `setattr` would insist on a Parameter
    elif isinstance(container, dict):
        for key, child in children.items():
            duplicate[key] = child
    else:
        for field, child in children.items():
            object.__setattr__(duplicate, field, child)  # the dataclass may be frozen
    return duplicate

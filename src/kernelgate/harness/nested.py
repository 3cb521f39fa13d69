"""Names and replaces the tensors inside tuples, lists, dicts, dataclasses and modules."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

_PLAIN = (torch.Tensor, int, float, type(None))
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Everything that is not a container, with names such as `output[0]` and `output.loss`."""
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
    """What an operator returned, by name. Plain numbers count as tensors; None and anything else is left out."""
    return {
        name: torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        for name, value in leaves(returned, "output")
        if isinstance(value, torch.Tensor | int | float)
    }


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

"""Takes the epsilons out of an adopted call. A test's reference often lacks them, which shows only on small inputs."""

import copy
import dataclasses
import inspect
from contextlib import suppress
from typing import Any

import torch

from ..harness.inputs import Inputs

_LARGEST = 1e-3
# Not zero, which would leave 0 / 0 in a tile's padding.
_NEGLIGIBLE = 1e-30


def without_epsilons(inputs: Inputs) -> tuple[list[str], Inputs]:
    """Give the names of the tiny floats among the arguments, their defaults and their modules, and inputs without."""
    defaults = {}
    with suppress(TypeError, ValueError):  # built-ins do not say
        defaults = {name: it.default for name, it in inspect.signature(inputs.adopted.function).parameters.items()}
    changed: dict[str, Any] = _negligible(defaults | inputs.values)
    names = list(changed)
    for name, module in inputs.values.items():
        if isinstance(module, torch.nn.Module) and (own := _negligible(vars(module))):
            changed[name] = copy.copy(module)
            vars(changed[name]).update(own)
            names += own
    return names, dataclasses.replace(inputs, values=inputs.values | changed)


def _negligible(values: dict[str, Any]) -> dict[str, float]:
    return {name: _NEGLIGIBLE for name, it in values.items() if isinstance(it, float) and 0 < it <= _LARGEST}

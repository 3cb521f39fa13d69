"""Finds the epsilons of an adopted kernel that its test's reference leaves out.

A test often compares `x / sqrt(sum(x * x) + eps)` with a formula that has no `eps`. On the test's inputs the two agree,
and on the small inputs of the `values` check they do not, which is no fault of the kernel.

The rule goes by a setting's effect, and not by its name. A float setting is an *omissible epsilon* if both hold:

- It is positive and at most 1e-3, which is the largest epsilon in common use.
- With that setting alone made negligible, the kernel still passes on the test's own inputs. So the test could not
  notice a reference that lacks it. A small learning rate or scale fails this, and keeps its value.

The `values` check passes a kernel on small inputs if it is right there once all such epsilons are negligible. A kernel
that misplaces an epsilon which the reference has is still wrong without it, and fails.
"""

import copy
import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

import torch

from ..harness.inputs import Inputs
from .trial import Trial

_LARGEST_EPSILON = 1e-3
# Not zero, which would leave 0 / 0 in a tile's padding.
_NEGLIGIBLE = 1e-30


@dataclasses.dataclass(frozen=True)
class FloatSetting:
    """A Python float that a call depends on: an argument, or an attribute of a module among the arguments."""

    name: str
    # The argument that holds the module, if the float is an attribute of one.
    module_argument: str | None = None


def find_omissible_epsilons(trial: Trial) -> list[FloatSetting]:
    """Return the kernel's epsilon-sized float settings that can each be set to almost zero with its test still passing.

    This is for a call recorded from an existing test, which could not notice if its reference left such an epsilon out.
    """
    epsilons = []
    for setting in _list_small_floats(trial.inputs):
        inputs = make_negligible(trial.inputs, [setting])
        call = trial.run_unless_refused(inputs, f"with {setting.name} made negligible")
        if call is not None and not trial.describe_errors(call):
            epsilons.append(setting)
    return epsilons


def make_negligible(inputs: Inputs, settings: Iterable[FloatSetting]) -> Inputs:
    """Return the inputs with each float argument or module attribute that `settings` names set to almost zero.

    A module is copied before its attribute is changed.
    """
    values = dict(inputs.values)
    for setting in settings:
        if setting.module_argument is None:
            values[setting.name] = _NEGLIGIBLE
        else:
            module = copy.copy(values[setting.module_argument])
            vars(module)[setting.name] = _NEGLIGIBLE
            values[setting.module_argument] = module
    return dataclasses.replace(inputs, values=values)


def _list_small_floats(inputs: Inputs) -> list[FloatSetting]:
    """List the float settings of a recorded kernel call that are small enough to be epsilons, at most 1e-3.

    They are sought among its arguments, the function's defaults, and the attributes of any `nn.Module` argument.
    """
    arguments = _get_default_arguments(inputs.adopted.function) | inputs.values
    settings = [FloatSetting(name) for name, value in arguments.items() if _is_small_float(value)]
    for argument, module in inputs.values.items():
        if isinstance(module, torch.nn.Module):
            settings += [FloatSetting(name, argument) for name, value in vars(module).items() if _is_small_float(value)]
    return settings


def _get_default_arguments(function: Any) -> dict[str, Any]:
    """Return the default value of each of a function's parameters, or an empty dict if it has no signature."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # built-ins do not say
        return {}
    return {name: parameter.default for name, parameter in parameters.items()}


def _is_small_float(value: object) -> bool:
    """Return whether a value is a positive Python float that is small enough to be an epsilon."""
    return isinstance(value, float) and 0 < value <= _LARGEST_EPSILON

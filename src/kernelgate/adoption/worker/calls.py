"""Describes the operator calls that a test or a script makes, by their shapes, options, lines and tiles."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from ...harness.inputs import Inputs
from ...harness.nested import leaves, output_tensors
from ...records.adoption import Lines, SeenCall, union_of_lines
from ...records.case import Caller, Params, is_dtype_key
from .callees import CalleeIndex
from .listening import CallListener, WatchedCall, WatchedLaunch

# For one operator in one test or script, with a backward pass and again without.
_MAX_DISTINCT_CALLS = 64
_MAX_LIST_OPTION_LENGTH = 8
_MAX_TEXT_LENGTH = 80


class _RunningCall(NamedTuple):
    """A call that has not returned yet, with the lines that have run under it so far."""

    call: WatchedCall
    params: Params
    lines: Lines


@dataclass
class _CallDetails:
    """What must be noted of a finished call while its tensors are still alive."""

    caller: Caller
    params: Params
    input_bytes: int
    options: list[str]
    defaults: list[str]
    obstacle: str
    has_gradients: bool
    lines: Lines


class CallLog(CallListener):
    """Logs each call under which kernels are launched.

    `get_caller` says who is making a call, and `take_lines` returns the lines that have run since it was last called.
    """

    def __init__(self, callees: CalleeIndex, get_caller: Callable[[], Caller], take_lines: Callable[[], Lines]) -> None:
        self._callees = callees
        self._get_caller = get_caller
        self._take_lines = take_lines
        self._details: dict[WatchedCall, _CallDetails] = {}
        self._running: list[_RunningCall] = []
        # The import paths of the operators whose gradients are taken, in any of their calls.
        self._differentiated_paths: set[str] = set()
        # Backward passes are among these.
        self._lines_outside_calls: Lines = {}
        self.all_lines: Lines = {}

    def before_call(self, call: WatchedCall, inputs: Inputs) -> None:
        """Note a call's shapes and options, and begin to collect the lines that run under it."""
        self.flush_lines()
        self._running.append(_RunningCall(call, describe_inputs(inputs), {}))

    def after_call(self, call: WatchedCall, inputs: Inputs, returned: Any) -> Any:
        """Log a finished call if it took tensors and launched kernels. Return its result unchanged."""
        self.flush_lines()
        while self._running[-1].call is not call:  # an exception ended those
            self._running.pop()
        _, params, lines = self._running.pop()
        if not (call.launches and params):
            return returned
        differentiable = [leaf for _, leaf in leaves(returned, "") if isinstance(leaf, torch.Tensor) and leaf.grad_fn]
        for tensor in differentiable:
            tensor.register_hook(lambda _, path=call.path: self._differentiated_paths.add(path))
        self._details[call] = _CallDetails(
            caller=self._get_caller(),
            params=params,
            input_bytes=sum(tensor.numel() * tensor.element_size() for tensor in inputs.tensors.values()),
            options=list(_describe_options(inputs, params)),
            defaults=call.callee.list_defaulted_parameters(inputs.values),
            obstacle=_explain_unrepeatable(inputs),
            has_gradients=bool(differentiable),
            lines=lines,
        )
        return returned

    def flush_lines(self) -> None:
        """Add the source lines that have just run to `all_lines`, and to each call that is under way."""
        new_lines = self._take_lines()
        recipients = [running.lines for running in self._running] or [self._lines_outside_calls]
        for lines in (self.all_lines, *recipients):
            for path, numbers in new_lines.items():
                lines.setdefault(path, set()).update(numbers)

    def list_operator_calls(self, outermost: Iterable[WatchedCall]) -> list[SeenCall]:
        """Return a record of each distinct operator call in the call trees `outermost`.

        Of calls with the same shapes and options, the first with a backward pass is kept, and the first without.
        """
        groups: dict[tuple[str, bool], dict[str, SeenCall]] = {}
        for call in self._select_operator_calls(outermost):
            record = self._build_record(call)
            distinct = groups.setdefault((call.path, record.is_differentiated), {})
            if len(distinct) < _MAX_DISTINCT_CALLS:
                distinct.setdefault(repr(record.params), record)
        return [record for distinct in groups.values() for record in distinct.values()]

    def _select_operator_calls(self, calls: Iterable[WatchedCall]) -> Iterator[WatchedCall]:
        """Walk trees of nested calls, and yield the calls at the level that is to be tested as an operator.

        A model's call is replaced by those of its layers, and a third-party call by the kernel-launching calls inside
        it, unless the manifest names the outer callable.
        """
        callees = self._callees
        for call in calls:
            inner_calls = list(self._select_operator_calls(call.inner_calls))
            has_layers = any(
                isinstance(inner.callee.identity, type) or callees.is_in_manifest(inner.path) for inner in inner_calls
            )
            is_only_container = inner_calls and (has_layers or not callees.is_project_module(call.module_name))
            if is_only_container and not callees.is_in_manifest(call.path):
                yield from inner_calls
            elif call in self._details:
                yield call

    def _build_record(self, call: WatchedCall) -> SeenCall:
        """Return a summary of a logged call for the main process: its shapes, options, kernels and source lines."""
        details = self._details[call]
        is_differentiated = details.has_gradients and call.path in self._differentiated_paths
        import_folder = self._callees.find_import_folder(call.module_name)
        specialisations: set[str] = set()
        for launch in call.launches:
            specialisations.update(_describe_specialisation(launch))
        return SeenCall(
            kernel=call.path,
            caller=replace(details.caller, call=call.number, import_folder=import_folder),
            params=details.params,
            is_own=self._callees.is_project_module(call.module_name),
            input_bytes=details.input_bytes,
            is_differentiated=is_differentiated,
            launched=sorted({launch.name for launch in call.launches}),
            options=details.options,
            defaults=details.defaults,
            specialisations=sorted(specialisations),
            lines=union_of_lines(details.lines, self._lines_outside_calls if is_differentiated else {}),
            obstacle=details.obstacle,
        )


def describe_inputs(inputs: Inputs) -> Params:
    """Return a call's shapes, dtypes, strides and options as a case's parameters, or {} if it has no tensor.

    The parameter `dtype` is that of the largest tensor.
    """
    tensors = {name: tensor for name, tensor in inputs.tensors.items() if not tensor.is_nested}
    if not tensors:
        return {}
    dtype = max(tensors.values(), key=torch.Tensor.numel).dtype
    params: Params = {}
    for name, tensor in tensors.items():
        params[name] = list(tensor.shape)
        if tensor.dtype != dtype:
            params[f"{name}_dtype"] = _to_param_value(tensor.dtype)
        if tensor.layout == torch.strided and not tensor.is_contiguous():
            params[f"{name}_strides"] = list(tensor.stride())
    params["dtype"] = _to_param_value(dtype)
    for name, value in _iter_scalar_arguments(inputs):
        if value is not None:  # so that a new optional argument leaves the ids as they are
            key = f"{name}_option" if name in params else name
            params[key] = _to_param_value(value)
    return params


def _iter_scalar_arguments(inputs: Inputs) -> Iterator[tuple[str, Any]]:
    """Yield, by name, the arguments that are scalars or short lists of them, and such attributes of modules."""
    for name, argument in inputs.values.items():
        values = _list_module_settings(argument, name) if isinstance(argument, torch.nn.Module) else {name: argument}
        for key, value in values.items():
            is_short_list = isinstance(value, tuple | list) and 0 < len(value) <= _MAX_LIST_OPTION_LENGTH
            if _is_scalar(value) or (is_short_list and all(map(_is_scalar, value))):
                yield key, value


def _list_module_settings(module: torch.nn.Module, name: str) -> dict[str, Any]:
    """Return a module's public attributes, each as `name.attribute`. `training` is left out while it is the default."""
    settings = {f"{name}.{key}": value for key, value in vars(module).items() if not key.startswith("_")}
    if module.training:
        del settings[f"{name}.training"]
    return settings


def _is_scalar(value: object) -> bool:
    """Return whether a value is a number, a string, a dtype, an enum member or None."""
    return isinstance(value, int | float | str | torch.dtype | Enum | None)


def _to_param_value(value: Any) -> Any:
    """Convert an argument to a number, a short string or None, which any report can store."""
    if isinstance(value, tuple | list):
        return "x".join(str(_to_param_value(element)) for element in value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value) if abs(value) < 2**63 else str(value)
    return value[:_MAX_TEXT_LENGTH] if isinstance(value, str) else value


def _describe_options(inputs: Inputs, params: Params) -> Iterator[str]:
    """Yield `name=value` for what may choose a call's code path besides its sizes: flags, dtypes, ranks and layouts."""
    for name, value in _iter_scalar_arguments(inputs):
        if isinstance(value, bool | str | Enum | None):
            yield f"{name}={_to_param_value(value)}"
        elif isinstance(value, float):
            yield f"{name}={'0' if value == 0 else 'nonzero'}"
    for name, value in params.items():
        if is_dtype_key(name):
            yield f"{name}={value}"
        elif name in inputs.tensors:
            yield f"{name}={len(value)}-d"
        elif name.endswith("_strides"):
            yield f"{name.removesuffix('_strides')}=strided"


def _describe_specialisation(launch: WatchedLaunch) -> Iterator[str]:
    """Yield labels for the variant of a Triton kernel that a launch exercises, so that unlike calls can be chosen.

    One label lists the constexpr values. For each integer argument and tile size, another says whether the argument
    spans several tiles, and whether the last is partial. Any constexpr that is a power of two above 1 is taken for a
    tile size.
    """
    constants = ", ".join(f"{name}={value}" for name, value in launch.constants)
    yield f"{launch.name}({constants})"
    tiles = {name: tile for name, tile in launch.constants if type(tile) is int and tile > 1 and tile.bit_count() == 1}
    for name, size in launch.sizes:
        for tile_name, tile in tiles.items():
            count = "several tiles" if size > tile else "one tile"
            extent = "in part" if size % tile else "whole"
            yield f"{launch.name}: {name} fills {count} of {tile_name} {extent}"


def _explain_unrepeatable(inputs: Inputs) -> str:
    """Return why a call with these inputs cannot be made again outside its test, or "" if it can."""
    device_types = {tensor.device.type for tensor in inputs.tensors.values()} - {"meta"}
    if any(map(torch.is_autocast_enabled, device_types)):
        return "it is called under autocast"
    for argument_name, argument in inputs.values.items():
        for name, leaf in leaves(argument, argument_name):
            if isinstance(leaf, torch.Tensor):
                is_plain = type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout == torch.strided
                if not is_plain or leaf.is_nested or leaf.is_meta:
                    return f"its argument {name} is a kind of tensor that kernelgate cannot copy"
            elif not isinstance(leaf, int | float | complex) and output_tensors(leaf):
                return f"its argument {name} is a {type(leaf).__name__}, whose tensors kernelgate cannot copy"
    return ""

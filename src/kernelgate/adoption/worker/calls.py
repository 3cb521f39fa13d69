"""Describes the calls of operators that a test or a script makes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from msgspec.structs import replace

from ...harness.inputs import Inputs
from ...harness.nested import leaves, output_tensors
from ...records.adoption import Lines, SeenCall, joined_lines
from ...records.case import Caller, Params, is_dtype_key
from .callees import Directory
from .watcher import Call, Launch, Listener

# Of one operator in one test or script: the different calls that are kept.
_MOST_CALLS = 64
_MOST_OPTIONS_IN_A_LIST, _LONGEST_TEXT = 8, 80


@dataclass
class _Notes:
    """What must be noted of a call while its tensors live."""

    caller: Caller
    params: Params
    input_bytes: int
    options: list[str]
    defaults: list[str]
    obstacle: str
    has_gradients: bool
    lines: Lines


class CallLog(Listener):
    """Notes each call under which kernels are launched.

    `caller` says who is making a call, and `take_lines` gives the lines that have run since it was last asked.
    """

    def __init__(self, directory: Directory, caller: Callable[[], Caller], take_lines: Callable[[], Lines]) -> None:
        self._directory, self._caller, self._take_lines = directory, caller, take_lines
        self._notes: dict[Call, _Notes] = {}
        self._open: list[tuple[Call, Params, Lines]] = []
        # The operators whose gradients are taken, in any of their calls.
        self._differentiated: set[str] = set()
        # What ran under no call, such as backward passes, and what ran at all.
        self._outside: Lines = {}
        self.lines: Lines = {}

    def before(self, call: Call, inputs: Inputs) -> None:
        self.gather_lines()
        self._open.append((call, describe(inputs), {}))

    def after(self, call: Call, inputs: Inputs, returned: Any) -> Any:
        self.gather_lines()
        while self._open[-1][0] is not call:  # an exception ended those
            self._open.pop()
        _, params, lines = self._open.pop()
        if not (call.launches and params):
            return returned
        results = [leaf for _, leaf in leaves(returned, "") if isinstance(leaf, torch.Tensor) and leaf.grad_fn]
        for result in results:
            result.register_hook(lambda _, path=call.path: self._differentiated.add(path))
        obstacle = _obstacle(inputs)
        size = sum(tensor.numel() * tensor.element_size() for tensor in inputs.tensors.values())
        options = list(_options(inputs, params))
        defaults = call.callee.left_at_their_defaults(inputs.values)
        self._notes[call] = _Notes(self._caller(), params, size, options, defaults, obstacle, bool(results), lines)
        return returned

    def gather_lines(self) -> None:
        """Put the lines that have just run down to the calls that are under way."""
        ran = self._take_lines()
        for lines in (self.lines, *([lines for _, _, lines in self._open] or [self._outside])):
            for path, numbers in ran.items():
                lines.setdefault(path, set()).update(numbers)

    def seen(self, outermost: Iterable[Call]) -> list[SeenCall]:
        """List the operators' calls. Of those with the same arguments, the first stays, or the first with gradients."""
        distinct: dict[str, dict[str, SeenCall]] = {}
        for call in self._operators(outermost):
            seen, kept = self._described(call), distinct.setdefault(call.path, {})
            earlier = kept.get(repr(seen.params))
            if (seen.is_differentiated > earlier.is_differentiated) if earlier else len(kept) < _MOST_CALLS:
                kept[repr(seen.params)] = seen
        return [call for kept in distinct.values() for call in kept.values()]

    def _operators(self, calls: Iterable[Call]) -> Iterator[Call]:
        """Pass over a model for its layers, and someone else's code for the project's inside it."""
        directory = self._directory
        for call in calls:
            inner = list(self._operators(call.inner))
            has_layers = any(isinstance(each.callee.identity, type) or directory.is_known(each.path) for each in inner)
            is_a_shell = inner and (has_layers or not directory.is_own(call.path.partition(":")[0]))
            if is_a_shell and not directory.is_known(call.path):
                yield from inner
            elif call in self._notes:
                yield call

    def _described(self, call: Call) -> SeenCall:
        notes, module = self._notes[call], call.path.partition(":")[0]
        is_differentiated = notes.has_gradients and call.path in self._differentiated
        return SeenCall(
            kernel=call.path,
            caller=replace(notes.caller, call=call.number, import_folder=self._directory.import_folder(module)),
            params=notes.params,
            is_own=self._directory.is_own(module),
            input_bytes=notes.input_bytes,
            is_differentiated=is_differentiated,
            launched=sorted({launch.name for launch in call.launches}),
            options=notes.options,
            defaults=notes.defaults,
            specialisations=sorted({each for launch in call.launches for each in _specialisations(launch)}),
            lines=joined_lines(notes.lines, self._outside if is_differentiated else {}),
            obstacle=notes.obstacle,
        )


def describe(inputs: Inputs) -> Params:
    """Give a call's shapes, dtypes and options. `dtype` is that of its largest tensor. Empty without any tensor."""
    tensors = {name: tensor for name, tensor in inputs.tensors.items() if not tensor.is_nested}
    if not tensors:
        return {}
    dtype = max(tensors.values(), key=torch.Tensor.numel).dtype
    params: Params = {}
    for name, tensor in tensors.items():
        params[name] = list(tensor.shape)
        if tensor.dtype != dtype:
            params[f"{name}_dtype"] = _spelled(tensor.dtype)
        if tensor.layout == torch.strided and not tensor.is_contiguous():
            params[f"{name}_strides"] = list(tensor.stride())
    params["dtype"] = _spelled(dtype)
    for name, value in _plain_values(inputs):
        if value is not None:  # so that a new optional argument leaves the ids as they are
            params[f"{name}_option" if name in params else name] = _spelled(value)
    return params


def _plain_values(inputs: Inputs) -> Iterator[tuple[str, Any]]:
    """Yield the arguments that are not tensors, and the settings of those that are modules."""
    for name, value in inputs.values.items():
        parts = {name: value}
        if isinstance(value, torch.nn.Module):
            settings = {key: setting for key, setting in vars(value).items() if not key.startswith("_")}
            parts = {f"{name}.{key}": setting for key, setting in settings.items()}
            if value.training:  # as it is unless somebody says otherwise
                del parts[f"{name}.training"]
        for key, part in parts.items():
            is_a_short_list = isinstance(part, tuple | list) and 0 < len(part) <= _MOST_OPTIONS_IN_A_LIST
            if _is_plain(part) or (is_a_short_list and all(map(_is_plain, part))):
                yield key, part


def _is_plain(value: object) -> bool:
    return isinstance(value, int | float | str | torch.dtype | Enum | None)


def _spelled(value: Any) -> Any:
    """Give a value in a form that any report can store."""
    if isinstance(value, tuple | list):
        return "x".join(str(_spelled(each)) for each in value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value) if abs(value) < 2**63 else str(value)
    return value[:_LONGEST_TEXT] if isinstance(value, str) else value


def _options(inputs: Inputs, params: Params) -> Iterator[str]:
    """Yield what chooses between a call's paths, besides its sizes."""
    for name, value in _plain_values(inputs):
        if isinstance(value, bool | str | Enum | None):
            yield f"{name}={_spelled(value)}"
        elif isinstance(value, float):
            yield f"{name}={'0' if value == 0 else 'nonzero'}"
    for name, value in params.items():
        if is_dtype_key(name):
            yield f"{name}={value}"
        elif name in inputs.tensors:
            yield f"{name}={len(value)}-d"
        elif name.endswith("_strides"):
            yield f"{name.removesuffix('_strides')}=strided"


def _specialisations(launch: Launch) -> Iterator[str]:
    """Yield the form in which a kernel is compiled, and how each size meets each tile."""
    yield f"{launch.name}({', '.join(f'{name}={value}' for name, value in launch.constants)})"
    tiles = {name: tile for name, tile in launch.constants if type(tile) is int and tile > 1 and tile.bit_count() == 1}
    for name, size in launch.sizes:
        for tile_name, tile in tiles.items():
            count = "several tiles" if size > tile else "one tile"
            yield f"{launch.name}: {name} fills {count} of {tile_name} {'in part' if size % tile else 'whole'}"


def _obstacle(inputs: Inputs) -> str:
    """Say why a call cannot be made again outside its test, if it cannot."""
    if any(map(torch.is_autocast_enabled, {tensor.device.type for tensor in inputs.tensors.values()} - {"meta"})):
        return "it is called under autocast"
    for name, leaf in (each for key, value in inputs.values.items() for each in leaves(value, key)):
        if isinstance(leaf, torch.Tensor):
            is_plain = type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout == torch.strided
            if not is_plain or leaf.is_nested or leaf.is_meta:
                return f"its argument {name} is a kind of tensor that kernelgate cannot copy"
        elif not isinstance(leaf, int | float | complex) and output_tensors(leaf):
            return f"its argument {name} is a {type(leaf).__name__}, whose tensors kernelgate cannot copy"
    return ""

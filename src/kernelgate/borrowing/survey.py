"""Runs a test or a program, and lists its operators' calls, their references, and the wrong results that it lets by."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from ..backends.triton import interpreter
from ..harness.blame import Raised, TooLarge, begin_another_call, describe, during
from ..harness.importing import Importer
from ..harness.inputs import Inputs, argument_of
from ..harness.nested import leaves, map_leaves, output_tensors
from ..harness.sides import file_of
from ..records.borrowed import THE_TESTS_OWN, SeenCall, Source, Watched
from ..records.case import Params
from . import sources
from .callees import Directory, declared_path
from .custom_ops import noting_registrations
from .recipe import NoReference, Recipe
from .tape import Tape
from .watcher import Call, Listener, Watcher

_FACTORS: dict[Literal["zeros", "scaled"], float] = {"scaled": 1.05, "zeros": 0.0}
# Of one test: the calls of each operator that are kept, and the operators whose results are made wrong.
_MOST_CALLS, _MOST_FALSIFIED = 8, 2


@dataclass
class _Notes:
    """What must be noted of a call while its tensors live."""

    form: Params
    input_bytes: int
    traits: list[str]
    obstacle: str
    has_gradients: bool


class _Noting(Listener):
    def __init__(self) -> None:
        self.notes: dict[Call, _Notes] = {}
        # The paths of the operators whose gradients are taken, in any of their calls.
        self.differentiated: set[str] = set()
        self._unfinished: dict[Call, None] = {}

    @property
    def last_operator(self) -> str:
        """The one that an exception ended, or else the last that launched kernels, as its backward pass may have."""
        return next((call.path for call in reversed(self._unfinished or self.notes)), "")

    def before(self, call: Call, inputs: Inputs) -> None:
        self._unfinished[call] = None

    def after(self, call: Call, inputs: Inputs, returned: Any) -> Any:
        begin_another_call()
        del self._unfinished[call]
        if call.launches and inputs.tensors:
            size = sum(each.numel() * each.element_size() for each in inputs.tensors.values())
            has_gradients = any(getattr(leaf, "requires_grad", False) for _, leaf in leaves(returned, ""))
            self.notes[call] = _Notes(form_of(inputs), size, list(_traits(inputs)), _obstacle(inputs), has_gradients)
            for _, leaf in leaves(returned, ""):
                if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                    leaf.register_hook(lambda _, path=call.path: self.differentiated.add(path))
        return returned


class _Falsifying(Listener):
    """Multiplies an operator's results by a factor, and leaves its gradients right."""

    def __init__(self, path: str, written: Sequence[str], factor: float) -> None:
        self._path, self._written, self._factor = path, written, factor
        self.has_changed_something = False

    def after(self, call: Call, inputs: Inputs, returned: Any) -> Any:
        begin_another_call()
        if call.path != self._path:
            return returned
        for name in inputs.tensors.keys() & self._written:
            inputs.tensors[name].data.copy_(self._wrong("", inputs.tensors[name].detach()))
        is_written = [inputs.tensors[name].data_ptr() for name in inputs.tensors.keys() & self._written].__contains__
        return map_leaves(
            lambda name, it: self._wrong(name, it) if torch.is_tensor(it) and not is_written(it.data_ptr()) else it,
            returned,
            "",
        )

    def _wrong(self, _: str, tensor: torch.Tensor) -> torch.Tensor:
        if self._factor and not tensor.is_floating_point():
            return tensor
        change = (tensor.detach().float() * (self._factor - 1)).nan_to_num(0, 0, 0)
        self.has_changed_something |= bool(change.any())
        return tensor + change.to(tensor.dtype) if tensor.requires_grad else (tensor.float() + change).to(tensor.dtype)


class Survey:
    def __init__(self, source: Source, importer: Importer, known: Sequence[str], reseed: Callable[[], None]) -> None:
        self._source, self._importer, self._reseed = source, importer, reseed
        self._directory = Directory(importer, known, source.file)

    def watched(self, launch_seconds: float) -> Watched:
        noting, tape = _Noting(), None if self._source.is_a_program else Tape()
        with interpreter.limiting_launches(launch_seconds), noting_registrations(self._directory.is_library):
            ending = self._run(watcher := Watcher(self._directory, noting, tape, self._source.is_a_program))
        if isinstance(ending.error, torch.OutOfMemoryError):  # it is then tried again, alone on its device
            raise Raised("input maker", ending.error)
        if ending.skipped_because:
            return Watched([], ending.skipped_because, is_skipped=True)
        trouble = describe(ending.error) if ending.error else "" if ending.is_found else "it was not found"
        left_out = {}
        if is_too_large := isinstance(ending.error, TooLarge):
            if path := noting.last_operator:
                left_out[path] = "its calls are too large for Triton's interpreter"
            trouble = f"{ending.error}; use a GPU, or a longer --timeout"
        if trouble and not (ending.has_failed_a_comparison or self._source.is_a_program):
            return Watched([], trouble, is_too_large, left_out)
        calls = list(self._operators(watcher.outermost))
        distinct: dict[str, dict[str, SeenCall]] = {}
        for call in (call for call in calls if not noting.notes[call].obstacle):
            kept, notes = distinct.setdefault(call.path, {}), noting.notes[call]
            key = repr(notes.form if self._source.is_a_program else (notes.form, notes.traits))
            if (key not in kept and len(kept) < _MOST_CALLS) or self._source.is_a_program:
                kept.setdefault(key, self._seen(call, noting, tape, bool(trouble)))
            elif key in kept and not kept[key].reference and (again := self._seen(call, noting, tape, False)).reference:
                kept[key] = again
        left_out |= {call.path: why for call in calls if (why := noting.notes[call].obstacle)}
        judged = [it for it in calls if tape and not (it.path in noting.differentiated and _is_ignored(it, tape))]
        last = {} if trouble else _last_operators(calls, judged)
        seen = [each for kept in distinct.values() for each in kept.values()]
        strays = list(watcher.strays)
        del watcher, calls, judged, noting, tape  # they hold the test's tensors
        tolerated = {path: wrong for path, written in last.items() if (wrong := self._tolerated(path, written))}
        return Watched(seen, trouble, is_too_large, left_out, strays, tolerated)

    def _run(self, watcher: Watcher) -> sources.Ending:
        with during(circumstance=""):
            return sources.run(self._source, watcher, self._importer, self._reseed, 0)

    def _operators(self, calls: Iterable[Call]) -> Iterator[Call]:
        """Pass over a model for its layers, and someone else's code for the project's inside it."""
        for call in calls:
            inner, directory = list(self._operators(call.inner)), self._directory
            has_layers = any(isinstance(it.callee.identity, type) or directory.is_known(it.path) for it in inner)
            is_a_shell = inner and (has_layers or not directory.is_own(call.path.partition(":")[0]))
            yield from inner if is_a_shell and not directory.is_known(call.path) else [call]

    def _seen(self, call: Call, noting: _Noting, tape: Tape | None, is_failing: bool) -> SeenCall:
        reference, why, compared, notes = None, "", [], noting.notes[call]
        is_differentiated = notes.has_gradients and call.path in noting.differentiated
        if tape:
            try:
                recipe = Recipe(tape, call.given, call.results)
                if not recipe.agrees:
                    raise NoReference("compares it with a tensor that is far from it")
                reference, compared = self._name_of(recipe), list(recipe.expected)
            except NoReference as refusal:
                why = f"its test {refusal}"
        source = self._source
        params = {"test": source.text} | ({"call": call.number} if call.number > 1 else {})
        launched = sorted({launch.name for launch in call.launches})
        switches = {f"{launch.name} {switch}" for launch in call.launches for switch in launch.switches}
        return SeenCall(
            kernel=call.path,
            params={"program": source.text} | notes.form if source.is_a_program else params,
            is_own=self._directory.is_own(call.path.partition(":")[0]),
            input_bytes=notes.input_bytes,
            launched=launched,
            traits=sorted({*notes.traits, *launched, *switches, *["backward"] * is_differentiated}),
            is_differentiated=is_differentiated,
            uses_tf32=any(launch.uses_tf32 for launch in call.launches),
            written=sorted({argument_of(name) for name in call.results.keys() & call.given.keys()}),
            compared=sorted({argument_of(name) for name in call.given.keys() & compared}),
            reference=reference,
            no_reference_because=why or "only a program calls it" * source.is_a_program,
            folders=[folder for path in (call.path, reference) if path and (folder := self._folder_of(path))],
            is_from_a_failing_test=is_failing,
        )

    def _name_of(self, recipe: Recipe) -> str:
        """Name the one function that does a reference's work, if there is one."""
        steps = [step for step in recipe.steps if not step.is_a_copy]
        paths = {declared_path(step.identity) for step in steps}
        own = {path for path in paths if path and self._directory.is_own(path.partition(":")[0])}
        [path, *others] = own or paths or [None]
        return path if path and not others and self._folder_of(path) is not None else THE_TESTS_OWN

    def _folder_of(self, path: str) -> str | None:
        """Give the project's folder from which a path's module is imported: empty for none, None if there is no way."""
        module = path.partition(":")[0]
        if not (file := file_of(sys.modules.get(module))) or not (inside := self._importer.side.path_of(file)):
            return ""
        parts, names = Path(inside).with_suffix("").parts, tuple(module.split("."))
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        return str(Path(*parts[: -len(names)])) if parts[-len(names) :] == names else None

    def _tolerated(self, path: str, written: Sequence[str]) -> Literal["zeros", "scaled"] | None:
        found = None
        for wrong, factor in _FACTORS.items():
            listener = _Falsifying(path, written, factor)
            ending = self._run(Watcher(self._directory, listener, None))
            if listener.has_changed_something:
                if ending.error or ending.skipped_because:
                    break
                found = wrong
        return found


def form_of(inputs: Inputs) -> Params:
    """Tell one of a program's calls from its others."""
    largest = max(inputs.tensors.values(), key=torch.Tensor.numel)
    shapes = [list(each.shape) for each in inputs.tensors.values()]
    return {"shapes": shapes, "dtype": str(largest.dtype).removeprefix("torch.")}


def _traits(inputs: Inputs) -> Iterator[str]:
    modules = {name: it for name, it in inputs.values.items() if isinstance(it, torch.nn.Module)}
    options = {f"{name}.{key}": it for name, module in modules.items() for key, it in vars(module).items()}
    for name, value in (inputs.values | options).items():
        if isinstance(value, bool | str | None) and "._" not in name:
            yield f"{name}={value}"
    for name, tensor in inputs.tensors.items():
        yield f"{name}: {tensor.dtype}"
        yield from [f"{name} is strided"] * (not tensor.is_contiguous())
    largest = max(inputs.tensors.values(), key=torch.Tensor.numel)
    yield f"{largest.ndim} axes"
    yield "part of a tile" if any(size % 16 for size in largest.shape[-1:]) else "whole tiles"
    yield from ["many tiles"] * (largest.numel() > 4096)


def _obstacle(inputs: Inputs) -> str:
    """Say why a call cannot be made again outside its test, if it cannot."""
    if any(
        torch.is_autocast_enabled(device)
        for device in {each.device.type for each in inputs.tensors.values()} - {"meta"}
    ):
        return "it is called under autocast"
    for name, leaf in (each for key, value in inputs.values.items() for each in leaves(value, key)):
        if isinstance(leaf, torch.Tensor) and type(leaf) not in (torch.Tensor, torch.nn.Parameter):
            return f"its argument {name} is a {type(leaf).__name__}, which kernelgate cannot copy"
        if not isinstance(leaf, torch.Tensor | int | float | complex) and output_tensors(leaf):
            return f"its argument {name} is a {type(leaf).__name__}, whose tensors kernelgate cannot copy"
    return ""


def _is_ignored(call: Call, tape: Tape) -> bool:
    """Whether no result of a call is compared. A test of gradients alone is not weak for that."""
    compared = {value.origin for each in tape.comparisons for value in (each.first, each.second)}
    return compared.isdisjoint(call.results.values())


def _last_operators(calls: Sequence[Call], among: Sequence[Call]) -> dict[str, list[str]]:
    """Give the operators that do not merely make another's inputs, each with any arguments that are its results."""
    consumed = {value.origin for call in calls for value in call.given.values()}
    last = [call for call in among if not consumed & set(call.results.values())]
    written = {call.path: list(call.results) if call.results.keys() <= call.given.keys() else [] for call in last}
    return dict(list(written.items())[:_MOST_FALSIFIED])

"""A case whose inputs, and perhaps whose reference, come from running a test or a script."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ...backends.base import Backend
from ...harness import settings
from ...harness.blame import BadManifest, Raised, Skip, acting, announce_kernel, during
from ...harness.importing import Importer, resolve
from ...harness.inputs import Inputs
from ...harness.nested import leaves, map_leaves
from ...harness.subject import Subject
from ...records.adoption import THE_TESTS_OWN, shapes_of
from ...records.case import Case
from ...records.result import Reason
from .callees import Directory, is_at
from .calls import describe
from .references.recipe import NoReference, Recipe
from .references.tape import Tape
from .replaying import Ending, Enough, replay
from .watcher import Call, Listener, Watcher


@dataclass
class _Adopted:
    """What goes with one set of inputs."""

    function: Callable[..., Any]
    positional: list[str]
    # The kernel's result with None for each tensor, and the names of those that the test took gradients of.
    form: Any = None
    differentiated: set[str] | None = None
    recipe: Recipe | None = None

    def call(self, function: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
        keywords = {name: value for name, value in inputs.values.items() if name not in self.positional}
        return partial(function, *(inputs.values[name] for name in self.positional), **keywords)

    def as_tested(self, returned: Any, results: Mapping[str, torch.Tensor] | None = None) -> Any:
        """Keep of a result what the test compares, and of its gradients those that the test takes."""

        def kept(name: str, leaf: Any) -> Any:
            if self.recipe and name not in self.recipe.expected:
                return None
            leaf = leaf if results is None else results[name]
            if self.recipe and isinstance(leaf, torch.Tensor):
                leaf = self.recipe.expected[name].compared_part(leaf)
            is_spare = self.differentiated is not None and name not in self.differentiated
            return leaf.detach() if is_spare and isinstance(leaf, torch.Tensor) else leaf

        return map_leaves(kept, returned, "output")


@dataclass
class Capture(Listener):
    """Copies the inputs of the case's call. With `stops_there`, nothing more is run."""

    case: Case
    stops_there: bool
    before_it: settings.Settings = field(default_factory=settings.current)
    taken: tuple[Call, Inputs, settings.Settings] | None = None
    form: Any = None
    differentiated: set[str] = field(default_factory=set)
    has_returned: bool = False

    @property
    def call(self) -> Call:
        assert self.taken
        return self.taken[0]

    def before(self, call: Call, inputs: Inputs) -> None:
        if self.taken or call.path != self.case.operator.kernel.path or not inputs.tensors:
            return
        if self._is_the_call(call, inputs):
            copies = inputs.copy() if torch.is_grad_enabled() else inputs.replacing(lambda _, it: it.detach()).copy()
            self.taken = call, copies, settings.worth_keeping(settings.changes_since(self.before_it))
            if self.stops_there:
                raise Enough
            announce_kernel("")

    def after(self, call: Call, inputs: Inputs, returned: Any) -> Any:
        if self.taken and call is self.taken[0]:
            self.forgives = self.has_returned = True
            self.form = map_leaves(lambda *_: None, returned, "output")
        if call.path == self.case.operator.kernel.path:  # a test may make one call for values and another for gradients
            for name, leaf in leaves(returned, "output"):
                if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                    leaf.register_hook(partial(self._note_gradient, name))
        return returned

    def _is_the_call(self, call: Call, inputs: Inputs) -> bool:
        case = self.case
        if not case.caller.is_script:
            return call.number == case.caller.call
        if case.found_in:
            return shapes_of(describe(inputs)) == shapes_of(case.params)
        largest = max(inputs.tensors.values(), key=torch.Tensor.numel)
        shapes = [list(tensor.shape) for tensor in inputs.tensors.values()]
        return (shapes, str(largest.dtype)) == (case.params["shapes"], f"torch.{case.params['dtype']}")

    def _note_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        self.differentiated |= set() if gradient is None else {name}


class AdoptedSubject(Subject):
    """With `is_timed`, a test is run only up to the call, and the kernel's result is left whole."""

    def __init__(
        self, case: Case, backend: Backend, seed: int, importer: Importer, peer: str | None, is_timed: bool
    ) -> None:
        self._caller = caller = case.caller
        folder = str(importer.side.root / caller.import_folder)
        if caller.import_folder and folder not in sys.path:
            sys.path.insert(0, folder)
        super().__init__(case, backend, seed, peer, importer.load)
        self._importer, self._is_a_peer = importer, peer is not None
        self._stops_there = is_timed or caller.is_script

    def make_inputs(self) -> Inputs:
        tape = Tape() if self.case.has_reference and not self._stops_there else None
        capture = self.capture(tape)
        return self.inputs_of(capture, self._recipe(tape, capture.call) if tape else None)

    def capture(self, tape: Tape | None) -> Capture:
        """Run the test or the script, and take a copy of the call's arguments."""
        caller, capture = self._caller, Capture(self.case, self._stops_there)
        directory = Directory(self._importer, [self.operator.kernel.path], caller.file)
        with during(circumstance=""), acting("input maker"):
            watcher = Watcher(directory, capture, tape, looks_deep=caller.is_script)
            ending = replay(caller, watcher, self._importer, self.reseed, self.seed)
            self._require_the_call(ending, capture)
        if tape and ending.error:
            tape.has_failed = True
        return capture

    def inputs_of(self, capture: Capture, recipe: Recipe | None) -> Inputs:
        assert capture.taken
        call, inputs, kept_settings = capture.taken
        settings.apply(kept_settings)
        adopted = _Adopted(call.callee.function, call.positional)
        if not self._stops_there:
            adopted.form, adopted.differentiated, adopted.recipe = capture.form, capture.differentiated, recipe

            def is_wanted(name: str) -> bool:
                return bool(capture.differentiated) and (not recipe or recipe.is_differentiable_in(name))

            inputs = inputs.replacing(lambda name, tensor: tensor if is_wanted(name) else tensor.detach())
        return Inputs(inputs.values, positional=False, adopted=adopted)

    def bind(self, inputs: Inputs) -> Callable[[], Any]:
        adopted: _Adopted = inputs.adopted
        function, written = self._kernel if self._is_a_peer else adopted.function, self.written_arguments
        if self._stops_there and not inputs.tensors_of(written).keys() & inputs.differentiable.keys():
            return adopted.call(function, inputs)
        return lambda: adopted.as_tested(adopted.call(function, inputs.writable(written))())

    def reference(self, key: str = "reference") -> Callable[[Inputs], Any]:
        def run(inputs: Inputs) -> Any:
            adopted: _Adopted = inputs.adopted
            if key != "reference" or not adopted.recipe:
                return adopted.as_tested(adopted.call(self._load_judge(key), inputs)())
            results = adopted.recipe.run(inputs.tensors)
            for name in results.keys() & inputs.tensors.keys():
                inputs.tensors[name].detach().copy_(results[name].detach())
            return adopted.as_tested(adopted.form, results)

        return run

    def remarks_on(self, inputs: Inputs) -> list[str]:
        adopted: _Adopted = inputs.adopted
        shares = {name: it.share for name, it in adopted.recipe.expected.items()} if adopted.recipe else {}
        return [f"only the part of {name} that its test compares was checked" for name, it in shares.items() if it < 1]

    def _load_judge(self, key: str) -> Callable[..., Any]:
        """Import a function without the settings of its module, which may be a test's."""
        return resolve(getattr(self.operator, key), f"ops.{self.operator.name}.{key}")

    def _require_the_call(self, ending: Ending, capture: Capture) -> None:
        where, caller = f"ops.{self.operator.name}", self._caller
        if ending.skipped_because:
            raise Skip(f"{caller.name} is skipped: {ending.skipped_because}", Reason.SKIPPED_BY_PROJECT)
        if ending.error and not (capture.has_returned and ending.has_failed_a_comparison):
            raise Raised("kernel" if capture.taken else "input maker", ending.error)
        if not ending.is_found and not self.case.found_in:
            raise BadManifest(f"{where}: {caller.name} does not exist; remove its case, or adopt its folder")
        if not capture.taken:
            raise LookupError(f"{caller.name} no longer makes this call of {self.operator.kernel.path}")

    def _recipe(self, tape: Tape, call: Call) -> Recipe | None:
        """Give the test's way to the reference. None if the manifest names one that the test does not use."""
        named = str(self.operator.reference)
        try:
            recipe = Recipe(tape, call.given, call.results)
        except NoReference as refusal:
            if named != THE_TESTS_OWN:
                return None
            raise Raised("reference", LookupError(f"{self._caller.name} {refusal}")) from None
        is_loaded = named.partition(":")[0] in sys.modules
        is_used = named == THE_TESTS_OWN or (is_loaded and any(is_at(named, it.identity) for it in recipe.steps))
        return recipe if is_used else None


def open_subject(
    case: Case, backend: Backend, seed: int, importer: Importer, peer: str | None = None, is_timed: bool = False
) -> Subject:
    if case.is_adopted:
        return AdoptedSubject(case, backend, seed, importer, peer, is_timed)
    return Subject(case, backend, seed, peer, importer.load)

"""A case whose inputs, and perhaps whose reference, come from running a test or a program."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..backends.base import Backend
from ..harness import settings
from ..harness.blame import BadManifest, Raised, Skip, acting, announce_kernel, during
from ..harness.importing import Importer, resolve
from ..harness.inputs import Inputs
from ..harness.nested import leaves, map_leaves
from ..harness.subject import Subject
from ..records.borrowed import THE_TESTS_OWN, Source
from ..records.case import Case
from ..records.result import Reason
from . import sources
from .callees import Directory, is_at
from .recipe import NoReference, Recipe
from .survey import form_of
from .tape import Tape
from .watcher import Call, Listener, Watcher


@dataclass
class _Borrowed:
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
class _Borrowing(Listener):
    """Copies the inputs of the case's call. With `stops_there`, nothing more is run."""

    case: Case
    stops_there: bool
    before_it: settings.Settings = field(default_factory=settings.current)
    taken: tuple[Call, Inputs, settings.Settings] | None = None
    form: Any = None
    differentiated: set[str] = field(default_factory=set)
    has_returned: bool = False

    def before(self, call: Call, inputs: Inputs) -> None:
        params = self.case.params
        if self.taken or call.path != self.case.operator.kernel.path or not inputs.tensors:
            return
        if form_of(inputs).items() <= params.items() if "shapes" in params else call.number == params.get("call", 1):
            copies = inputs.copy() if torch.is_grad_enabled() else inputs.replacing(lambda _, it: it.detach()).copy()
            self.taken = call, copies, settings.worth_keeping(settings.changes_since(self.before_it))
            if self.stops_there:
                raise sources.Enough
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

    def _note_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        self.differentiated |= set() if gradient is None else {name}


class BorrowedSubject(Subject):
    """With `is_timed`, a test is run only up to the call, and the kernel's result is left whole."""

    def __init__(
        self, case: Case, backend: Backend, seed: int, importer: Importer, peer: str | None, is_timed: bool
    ) -> None:
        super().__init__(case, backend, seed, peer, importer.load)
        self._importer, self._source, self._is_a_peer = importer, Source.of(case.params), peer is not None
        self._stops_there = is_timed or self._source.is_a_program

    def make_inputs(self) -> Inputs:
        source, listener = self._source, _Borrowing(self.case, self._stops_there)
        tape = Tape() if self.case.has_reference and not self._stops_there else None
        directory = Directory(self._importer, [self.operator.kernel.path], source.file)
        with during(circumstance=""), acting("input maker"):
            watcher = Watcher(directory, listener, tape, source.is_a_program)
            ending = sources.run(source, watcher, self._importer, self.reseed, self.seed)
            self._require_the_call(ending, listener)
        assert listener.taken
        call, inputs, kept_settings = listener.taken
        settings.apply(kept_settings)
        borrowed = _Borrowed(call.callee.function, call.positional)
        if not self._stops_there:
            borrowed.form, borrowed.differentiated = listener.form, listener.differentiated
            borrowed.recipe = recipe = self._recipe(tape, call) if tape else None

            def is_wanted(name: str) -> bool:
                return bool(listener.differentiated) and (not recipe or recipe.is_differentiable_in(name))

            inputs = inputs.replacing(lambda name, it: it if is_wanted(name) else it.detach())
        return Inputs(inputs.values, positional=False, borrowed=borrowed)

    def bind(self, inputs: Inputs) -> Callable[[], Any]:
        borrowed: _Borrowed = inputs.borrowed
        function, written = self._kernel if self._is_a_peer else borrowed.function, self.written_arguments
        if self._stops_there and not inputs.tensors_of(written).keys() & inputs.differentiable.keys():
            return borrowed.call(function, inputs)
        return lambda: borrowed.as_tested(borrowed.call(function, inputs.writable(written))())

    def reference(self, key: str = "reference") -> Callable[[Inputs], Any]:
        def run(inputs: Inputs) -> Any:
            borrowed: _Borrowed = inputs.borrowed
            if key != "reference" or not borrowed.recipe:
                return borrowed.as_tested(borrowed.call(self._load_judge(key), inputs)())
            results = borrowed.recipe.run(inputs.tensors)
            for name in results.keys() & inputs.tensors.keys():
                inputs.tensors[name].detach().copy_(results[name].detach())
            return borrowed.as_tested(borrowed.form, results)

        return run

    def remarks_on(self, inputs: Inputs) -> list[str]:
        borrowed: _Borrowed = inputs.borrowed
        shares = {name: it.share for name, it in borrowed.recipe.expected.items()} if borrowed.recipe else {}
        return [f"only the part of {name} that its test compares was checked" for name, it in shares.items() if it < 1]

    def _load_judge(self, key: str) -> Callable[..., Any]:
        """Import a function without the settings of its module, which may be a test's."""
        return resolve(getattr(self.operator, key), f"ops.{self.operator.name}.{key}")

    def _require_the_call(self, ending: sources.Ending, listener: _Borrowing) -> None:
        where, source = f"ops.{self.operator.name}", self._source
        if ending.skipped_because:
            raise Skip(f"{source.text} is skipped: {ending.skipped_because}", Reason.SKIPPED_BY_PROJECT)
        if ending.error and not (listener.has_returned and ending.has_failed_a_comparison):
            raise Raised("kernel" if listener.taken else "input maker", ending.error)
        if not ending.is_found:
            raise BadManifest(f"{where}: {source.text} does not exist; remove its case, and run `kernelgate adopt`")
        if not listener.taken:
            raise LookupError(f"{source.text} no longer makes this call of {self.operator.kernel.path}")

    def _recipe(self, tape: Tape, call: Call) -> Recipe | None:
        """Give the test's way to the reference. None if the manifest names one that the test does not use."""
        named = str(self.operator.reference)
        try:
            recipe = Recipe(tape, call.given, call.results)
        except NoReference as refusal:
            if named != THE_TESTS_OWN:
                return None
            raise Raised("reference", LookupError(f"{self._source.text} {refusal}")) from None
        is_loaded = named.partition(":")[0] in sys.modules
        is_used = named == THE_TESTS_OWN or (is_loaded and any(is_at(named, it.identity) for it in recipe.steps))
        return recipe if is_used else None


def open_subject(
    case: Case, backend: Backend, seed: int, importer: Importer, peer: str | None = None, is_timed: bool = False
) -> Subject:
    if case.is_borrowed:
        return BorrowedSubject(case, backend, seed, importer, peer, is_timed)
    return Subject(case, backend, seed, peer, importer.load)

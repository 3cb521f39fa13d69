"""One case of one operator, with its code imported and ready to call."""

import copy
import inspect
import random
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..errors import suggest
from ..records.case import Callee, Case, is_dtype_key, without_reference
from ..records.requests import Party
from ..records.result import Reason
from .blame import BadManifest, Raised, Skip, acting, during, wait_with
from .importing import resolve
from .inputs import Inputs
from .settings import allow_tf32

if TYPE_CHECKING:
    from ..backends.base import Backend

# Takes an import path and its key in the manifest.
Load = Callable[[str, str], Callable[..., Any]]
INCOMING_GRADIENT = "grad_output"

T = TypeVar("T")


class Subject:
    """`peer` names a peer to call in the kernel's place."""

    def __init__(
        self, case: Case, backend: "Backend", seed: int, peer: str | None = None, load: Load = resolve
    ) -> None:
        wait_with(backend.synchronize)
        self.case, self.operator, self.seed = case, case.operator, seed
        self.backend, self.device = backend, backend.device
        # Variations of the inputs on which the reference has ended an earlier process.
        self.ruled_out: Collection[str] = ()
        # What the reference's first exact run showed: whether it casts to less than float64, and whether it draws
        # from a generator of its own. Watching for these triples its time, so later runs do so only if need be.
        self.reference_narrows: bool | None = None
        self.reference_draws: bool | None = None
        self._load, self._loaded = load, dict[str, Callable[..., Any]]()
        _require_platform(case, backend)
        self._callee: Callee = self.operator.peers[peer] if peer else self.operator.kernel
        self._kernel = self.load("kernel", f"peers.{peer}" if peer else "kernel", self._callee.path)

    @property
    def written_arguments(self) -> list[str]:
        return self.operator.mutates + self.operator.destroys

    @property
    def looseness(self) -> float:
        return max((each.factor for each in self.case.loosen if self.backend.name in each.devices), default=1.0)

    def with_seed(self, seed: int) -> Self:
        other = copy.copy(self)
        other.seed = seed
        return other

    def without_reference(self) -> Self:
        other = copy.copy(self)
        other.case = without_reference(self.case)
        other.operator = other.case.operator
        return other

    def on_cpu(self) -> Self:
        other = copy.copy(self)
        other.device = torch.device("cpu")
        return other

    def load(self, party: Party, key: str, path: str) -> Callable[..., Any]:
        """Import one of the operator's functions. `key` is where the manifest names it."""
        if path not in self._loaded:
            with during(is_importing=True), acting(party):
                self._loaded[path] = self._load(path, f"ops.{self.operator.name}.{key}")
            self.backend.begin_case()
            allow_tf32(self.case.tf32)
        return self._loaded[path]

    def reseed(self) -> None:
        seed_all(self.backend, self.seed)

    def has_drawn(self) -> bool:
        """Whether torch has drawn random numbers since `reseed`."""
        return any(
            not torch.equal(each.get_state(), torch.Generator(each.device).manual_seed(self.seed).get_state())
            for each in self.backend.generators()
        )

    def make_inputs(self) -> Inputs:
        assert self.operator.inputs
        maker = self.load("input maker", "inputs", self.operator.inputs)
        values = {key: getattr(torch, value) if is_dtype_key(key) else value for key, value in self.case.params.items()}
        values["device"] = self.device
        self._require_keywords(maker, values)
        self.reseed()
        with acting("input maker"):
            made = maker(**values)
            if not isinstance(made, dict | tuple):
                raise TypeError(f"it must return a dict or a tuple of arguments, not a {type(made).__name__}")
        named = made if isinstance(made, dict) else dict(zip(self._positional_names(len(made)), made, strict=True))
        self._require_named_arguments(named)
        inputs = Inputs(named, positional=isinstance(made, tuple))
        for name, tensor in inputs.tensors.items():
            if tensor.layout != torch.strided or tensor.is_nested:
                raise Skip(f"kernelgate cannot copy sparse or nested tensors such as {name}; pass their dense parts")
        return inputs.with_data(lambda _, tensor: tensor)

    def bind(self, inputs: Inputs) -> Callable[[], Any]:
        """The kernel's call on these inputs, with any set-up already done."""
        if not self._callee.setup:
            kernel = self._kernel
        else:
            kernel = inputs.pass_to(self._kernel) if _parameters(self._kernel) != [] else self._kernel()
            if _parameters(kernel) == []:
                return kernel
        written = self.written_arguments
        if inputs.tensors_of(written).keys() & inputs.differentiable.keys():
            return lambda: inputs.writable(written).pass_to(kernel)
        return lambda: inputs.pass_to(kernel)

    def reference(self, key: str = "reference") -> Callable[[Inputs], Any]:
        """Give the reference, or with the key "truth" that function, as one that takes the inputs whole."""
        function = self.load("reference", key, getattr(self.operator, key))
        return lambda inputs: inputs.pass_to(function)

    def remarks_on(self, inputs: Inputs) -> list[str]:
        """Say what the reference for these inputs leaves unjudged."""
        return []

    def unless_refused(self, variation: str, run_reference: Callable[[], T]) -> T | None:
        """Run the reference on varied inputs. None if it refuses them, or did so in an earlier process."""
        if variation in self.ruled_out:
            return None
        try:
            return run_reference()
        except (Raised, Skip) as refusal:
            if isinstance(refusal, Raised) and refusal.ends_the_case:
                raise
            return None

    def _require_named_arguments(self, made: Collection[str]) -> None:
        operator = self.operator
        dense = operator.contiguous if isinstance(operator.contiguous, list) else []
        named = {"mutates": operator.mutates, "destroys": operator.destroys, "contiguous": dense}
        for key, names in (named | {"batch_invariant": operator.batch_invariant}).items():
            known = [*made, *([INCOMING_GRADIENT] if key == "destroys" else [])]
            if key == "contiguous":  # an optional argument is made only in some cases
                known += [each.name for each in _parameters(self._kernel) or [] if each.default is not each.empty]
            for name in (name for name in names if name not in known):
                why = "callers cannot choose a gradient's layout" if name == INCOMING_GRADIENT else suggest(name, known)
                raise BadManifest(f"ops.{operator.name}.{key}: there is no argument {name!r}; {why}")

    def _require_keywords(self, maker: Callable[..., Any], values: dict[str, Any]) -> None:
        parameters = _parameters(maker)
        if parameters is None or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return
        where, names = f"ops.{self.operator.name}", [parameter.name for parameter in parameters]
        for key in sorted(values.keys() - names):
            raise BadManifest(f"{where}: {self.operator.inputs} takes no keyword {key!r}; {suggest(key, names)}")
        try:
            inspect.Signature(parameters).bind(**values)
        except TypeError as error:
            raise BadManifest(f"{where}: the case {self.case.id} does not suit its input maker: {error}") from None

    def _positional_names(self, count: int) -> list[str]:
        reference = self.operator.reference
        for function in (self._kernel, *([self.load("reference", "reference", reference)] if reference else [])):
            names = [each.name for each in _parameters(function) or [] if each.kind <= each.POSITIONAL_OR_KEYWORD]
            if len(names) >= count:
                return names[:count]
        return [f"arg{index}" for index in range(count)]


def seed_all(backend: "Backend", seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in backend.generators():
        generator.manual_seed(seed)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # built-ins do not say
        return None


def _require_platform(case: Case, backend: "Backend") -> None:
    for needs in case.requires:
        if needs.triton and not _has_triton(needs.triton, found := backend.describe().versions.get("triton")):
            raise Skip(
                f"requires Triton {needs.triton}; this is {f'Triton {found}' if found else 'without it'}",
                Reason.UNMET_REQUIREMENT,
            )
        wanted = [f"compute capability {needs.capability}"] if needs.capability else []
        wanted += [f"{needs.memory_gb:g} GB of GPU memory"] if needs.memory_gb else []
        if wanted and (shortfall := backend.shortfall(needs)):
            raise Skip(f"requires {' and '.join(wanted)}; {shortfall}", Reason.UNMET_REQUIREMENT)


def _has_triton(wanted: str, found: str | None) -> bool:
    """Compare by the release alone, so that a nightly build counts as the release that it leads to."""
    return found is not None and Version(found).base_version in SpecifierSet(wanted)

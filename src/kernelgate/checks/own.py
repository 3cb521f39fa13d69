"""Runs a check that the project names under `[checks]`. docs/checks.md says what such a function gets and gives."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ..errors import suggest
from ..harness.blame import BadManifest, acting
from ..harness.inputs import Inputs
from ..records.case import CheckName
from .trial import Fault, NotApplicable, Trial


def check(trial: Trial, name: CheckName, source: bytes | None = None) -> Iterator[Fault]:
    """Run one such check. `source` replaces the module that defines it, as a gate runs the base's version too."""
    path = trial.subject.operator.checks[name]
    function = trial.subject.load("project's check", f"checks.{name}", path)
    if source is not None:
        with acting("project's check"):
            function = _defined_by(source, path)
    offered = _offer(trial)
    wanted = inspect.signature(function).parameters
    for keyword, parameter in wanted.items():
        if keyword not in offered and parameter.default is parameter.empty and parameter.kind < parameter.VAR_KEYWORD:
            raise BadManifest(f"checks.{name}: {path} asks for {keyword!r}; {suggest(keyword, offered)}")
    if "reference" in wanted and offered["reference"] is None:
        raise NotApplicable("it needs a reference")
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values())
    trial.subject.reseed()
    with acting("project's check"):
        try:
            said, why = function(**{key: it for key, it in offered.items() if takes_all or key in wanted}), ""
        except AssertionError as error:
            said, why = False, str(error)
        if said is not NotImplemented and not isinstance(said, bool | None):
            raise TypeError(f"it must return True, False or NotImplemented, or assert; it returned {said!r:.80}")
    if said is NotImplemented:
        raise NotApplicable("it does not apply to this case")
    if said is False:
        yield Fault(f"fails the project's check {name}", why or f"{path} refused it")


def _offer(trial: Trial) -> dict[str, Any]:
    subject = trial.subject

    def given(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        named = dict(zip(trial.inputs.values, args, strict=False)) | kwargs
        return Inputs(named, trial.inputs.positional and not kwargs, trial.inputs.adopted)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with acting("kernel"):
            return subject.bind(given(args, kwargs))()

    reference: Callable[..., Any] | None = None
    if subject.case.has_reference and subject.case.is_adopted:
        reference = lambda *args, **kwargs: subject.reference()(given(args, kwargs))  # noqa: E731
    elif subject.case.has_reference:
        reference = subject.load("reference", "reference", str(subject.operator.reference))
    return {
        "kernel": kernel,
        "reference": reference,
        "inputs": trial.inputs.copy().as_made,
        "op": subject.operator.name,
        "params": dict(subject.case.params),
        "device": subject.device,
    }


def _defined_by(source: bytes, path: str) -> Callable[..., Any]:
    name, _, attributes = path.partition(":")
    found: Any = ModuleType(name)
    vars(found).update(__package__=sys.modules[name].__package__, __file__=sys.modules[name].__file__)
    exec(compile(source, f"the base's {name}", "exec"), vars(found))
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found

"""Runs a check that the project names under `[checks]`. docs/checks.md says what such a function gets and gives."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ..errors import suggest
from ..harness.blame import BadManifest, running_code_of
from ..harness.inputs import Inputs
from ..records.case import CheckName
from ..records.faults import FaultKind
from .trial import Fault, NotApplicable, Trial


def check(trial: Trial, name: CheckName, source: bytes | None = None) -> Iterator[Fault]:
    """Run the user-written check `name` on a test case, and yield a fault if it returns False or fails an `assert`.

    `source`, if given, replaces the code of the module that defines it, so that the merge base's version can be run
    too.
    """
    path = trial.subject.operator.checks[name]
    function = trial.subject.load("project's check", f"checks.{name}", path)
    if source is not None:
        with running_code_of("project's check"):
            function = _load_from_source(source, path)
    keywords = _select_keywords(function, _make_available_keywords(trial), f"checks.{name}: {path}")
    trial.subject.reseed()
    message = ""
    with running_code_of("project's check"):
        try:
            returned = function(**keywords)
        except AssertionError as error:
            returned, message = False, str(error)
        if returned is not NotImplemented and not isinstance(returned, bool | None):
            raise TypeError(f"it must return True, False or NotImplemented, or assert; it returned {returned!r:.80}")
    if returned is NotImplemented:
        raise NotApplicable("it does not apply to this case")
    if returned is False:
        yield Fault(FaultKind.PROJECT_CHECK, message or f"{path} refused it", qualifier=name)


def _make_available_keywords(trial: Trial) -> dict[str, Any]:
    """Return every keyword argument that a project's check may ask for, such as `kernel` and `inputs`."""
    subject = trial.subject

    def to_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        """Turn the arguments of a call that the project's check makes into `Inputs`, named as the case's are."""
        named = dict(zip(trial.inputs.values, args, strict=False)) | kwargs
        return Inputs(named, trial.inputs.positional and not kwargs, trial.inputs.adopted)

    def call_kernel(*args: Any, **kwargs: Any) -> Any:
        """Call the operator's kernel, so that an exception is blamed on it and not on the project's check."""
        with running_code_of("kernel"):
            return subject.bind(to_inputs(args, kwargs))()

    def call_adopted_reference(*args: Any, **kwargs: Any) -> Any:
        """Call the reference function that was extracted from an existing test, with the kernel's arguments."""
        return subject.reference()(to_inputs(args, kwargs))

    reference: Callable[..., Any] | None = None
    if subject.case.has_reference and subject.case.is_adopted:
        reference = call_adopted_reference
    elif subject.case.has_reference:
        reference = subject.load("reference", "reference", str(subject.operator.reference))
    return {
        "kernel": call_kernel,
        "reference": reference,
        "inputs": trial.inputs.copy().as_made,
        "op": subject.operator.name,
        "params": dict(subject.case.params),
        "device": subject.device,
    }


def _select_keywords(function: Callable[..., Any], available: dict[str, Any], label: str) -> dict[str, Any]:
    """Return the available keyword arguments that a check's signature names, or all if it takes `**kwargs`.

    Raise `BadManifest`, beginning with `label`, if it requires an unknown one, and `NotApplicable` if it names a
    reference that the operator lacks.
    """
    parameters = inspect.signature(function).parameters
    for keyword, parameter in parameters.items():
        is_required = parameter.default is parameter.empty and parameter.kind < parameter.VAR_KEYWORD
        if is_required and keyword not in available:
            raise BadManifest(f"{label} asks for {keyword!r}; {suggest(keyword, available)}")
    if "reference" in parameters and available["reference"] is None:
        raise NotApplicable("it needs a reference")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return available
    return {keyword: value for keyword, value in available.items() if keyword in parameters}


def _load_from_source(source: bytes, path: str) -> Callable[..., Any]:
    """Execute `source` as a private copy of the module in a `module:function` path, and return that function."""
    module_name, _, attributes = path.partition(":")
    imported = sys.modules[module_name]
    module = ModuleType(module_name)
    vars(module).update(__package__=imported.__package__, __file__=imported.__file__)
    exec(compile(source, f"the base's {module_name}", "exec"), vars(module))
    found: Any = module
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found

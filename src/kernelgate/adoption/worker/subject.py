"""Gives an adopted case its inputs, and perhaps its reference, by replaying the test or the script that makes it."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from ...backends.base import Backend
from ...harness import settings
from ...harness.blame import BadManifest, ProjectError, Skip, announce_kernel_call, error_context, running_code_of
from ...harness.importing import Importer, import_callable
from ...harness.inputs import Inputs
from ...harness.nested import leaves, map_leaves
from ...harness.subject import Subject
from ...records.adoption import REFERENCE_FROM_TEST, shapes_and_dtype
from ...records.case import Case
from ...records.result import Reason
from .callees import CalleeIndex, path_resolves_to
from .calls import describe_inputs
from .listening import CallListener, WatchedCall
from .references.extraction import ExtractedReference, NoReference, extract_reference
from .references.tape import Tape
from .replaying import ReplayOutcome, StopReplay, replay
from .watcher import CallWatcher


@dataclass
class _AdoptedCall:
    """How a test calls its operator, and what it does with the result. It travels in `Inputs.adopted`."""

    function: Callable[..., Any]
    positional_names: list[str]
    # The kernel's result, with None in the place of each tensor or other leaf.
    output_structure: Any = None
    # The names of the outputs that the test took gradients of. None if the test was stopped before that could show.
    differentiated_outputs: set[str] | None = None
    reference: ExtractedReference | None = None

    def bind(self, function: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
        """Return `function` with the inputs bound to it, by position or by keyword as the test passed them."""
        keywords = {name: value for name, value in inputs.values.items() if name not in self.positional_names}
        return partial(function, *(inputs.values[name] for name in self.positional_names), **keywords)

    def restrict_to_tested(self, returned: Any, replacements: Mapping[str, torch.Tensor] | None = None) -> Any:
        """Return an operator's result, `returned`, reduced to what its test checks.

        Outputs that the test does not compare become None, and elements that it does not compare become zero. Outputs
        whose gradients it does not take are detached. With `replacements`, `returned` gives only the nesting, and each
        output is taken from them by name.
        """

        def restrict_output(name: str, output: Any) -> Any:
            """Return one output, masked and detached to suit the test, or None if the test does not compare it."""
            if self.reference and name not in self.reference.expected:
                return None
            if replacements is not None:
                output = replacements[name]
            if not isinstance(output, torch.Tensor):
                return output
            if self.reference:
                output = self.reference.expected[name].zero_uncompared(output)
            if self.differentiated_outputs is not None and name not in self.differentiated_outputs:
                return output.detach()
            return output

        return map_leaves(restrict_output, returned, "output")


class CapturedCall(NamedTuple):
    """A call of a test or a script, with copies of its arguments and the global settings that it was made under."""

    call: WatchedCall
    inputs: Inputs
    changed_settings: settings.Settings


@dataclass
class CallCapture(CallListener):
    """Copies the arguments of a case's call while its test or script runs. `stops_at_call` ends the run there."""

    case: Case
    stops_at_call: bool
    settings_before_replay: settings.Settings = field(default_factory=settings.current)
    captured: CapturedCall | None = None
    # As in `_AdoptedCall`.
    output_structure: Any = None
    differentiated_outputs: set[str] = field(default_factory=set)
    has_returned: bool = False

    @property
    def call(self) -> WatchedCall:
        """The call that was captured."""
        assert self.captured
        return self.captured.call

    def before_call(self, call: WatchedCall, inputs: Inputs) -> None:
        """If this intercepted call is the one to capture, store copies of its arguments and the global settings.

        With `stops_at_call`, then raise StopReplay to end the test or the script there.
        """
        if self.captured or call.path != self.case.operator.kernel.path or not inputs.tensors:
            return
        if not self._is_wanted_call(call, inputs):
            return
        if not torch.is_grad_enabled():
            inputs = inputs.map_values(lambda _, tensor: tensor.detach())
        copies = inputs.copy()
        changed_settings = settings.affecting_kernel(settings.changes_since(self.settings_before_replay))
        self.captured = CapturedCall(call, copies, changed_settings)
        if self.stops_at_call:
            raise StopReplay
        announce_kernel_call("")

    def after_call(self, call: WatchedCall, inputs: Inputs, returned: Any) -> Any:
        """Note the structure of the captured call's result, and watch the operator's outputs for gradients.

        Once that call has returned, the test goes on past failed assertions. The result is returned unchanged.
        """
        if self.captured and call is self.captured.call:
            self.has_returned = True
            self.ignores_failed_assertions = True
            self.output_structure = map_leaves(lambda *_: None, returned, "output")
        if call.path == self.case.operator.kernel.path:  # a test may make one call for values and another for gradients
            for name, leaf in leaves(returned, "output"):
                if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                    leaf.register_hook(partial(self._on_gradient, name))
        return returned

    def _is_wanted_call(self, call: WatchedCall, inputs: Inputs) -> bool:
        """Return whether an intercepted call of the operator is the one whose arguments are to be captured.

        In a test, that is decided by its position among the operator's calls, and in a script, by its shapes and dtype.
        """
        case = self.case
        if not case.caller.is_script:
            return call.number == case.caller.call
        if case.found_in:
            return shapes_and_dtype(describe_inputs(inputs)) == shapes_and_dtype(case.params)
        # A case that is pinned in the manifest lists its shapes without their names.
        largest = max(inputs.tensors.values(), key=torch.Tensor.numel)
        shapes = [list(tensor.shape) for tensor in inputs.tensors.values()]
        return (shapes, str(largest.dtype)) == (case.params["shapes"], f"torch.{case.params['dtype']}")

    def _on_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        """Note that a gradient has reached the named output. It is a tensor's backward hook."""
        if gradient is not None:
            self.differentiated_outputs.add(name)


class AdoptedSubject(Subject):
    """A case whose inputs come from replaying a test or a script.

    With `is_timed`, a test is run only up to the call, and the kernel's result is left whole.
    """

    def __init__(
        self, case: Case, backend: Backend, seed: int, importer: Importer, peer: str | None, is_timed: bool
    ) -> None:
        """Import the case's kernel, after adding to `sys.path` the folder from which its test imported it."""
        self._caller = caller = case.caller
        folder = str(importer.side.root / caller.import_folder)
        if caller.import_folder and folder not in sys.path:
            sys.path.insert(0, folder)
        super().__init__(case, backend, seed, peer, importer.load)
        self._importer = importer
        self._is_peer = peer is not None
        self._stops_at_call = is_timed or caller.is_script

    def make_inputs(self) -> Inputs:
        """Get a case's inputs by running the test or script that it came from, to copy the operator call's arguments.

        The returned inputs also carry the test's reference computation, if the case uses it.
        """
        tape = Tape() if self.case.has_reference and not self._stops_at_call else None
        capture = self.capture_call(tape)
        reference = self._extract_reference(tape, capture.call) if tape else None
        return self.build_inputs(capture, reference)

    def capture_call(self, tape: Tape | None) -> CallCapture:
        """Run the test or script that a case came from, and return a `CallCapture` with the operator call's arguments.

        If a `tape` is given, the test's torch operations are recorded on it.
        """
        caller = self._caller
        capture = CallCapture(self.case, self._stops_at_call)
        callees = CalleeIndex(self._importer, [self.operator.kernel.path], caller.file)
        with error_context(circumstance=""), running_code_of("input maker"):
            watcher = CallWatcher(callees, capture, tape, rewrites_all_code=caller.is_script)
            outcome = replay(caller, watcher, self._importer, self.reseed, self.seed)
            self._require_captured_call(outcome, capture)
        if tape and outcome.error:
            tape.has_test_failed = True
        return capture

    def build_inputs(self, capture: CallCapture, reference: ExtractedReference | None) -> Inputs:
        """Return the arguments of a call captured from a test as a case's inputs, and apply the call's global settings.

        If the test ran to its end, the inputs whose gradients it does not take are detached, and `reference`, the
        test's computation of the expected results, is attached to the inputs.
        """
        assert capture.captured
        call, inputs, changed_settings = capture.captured
        settings.apply(changed_settings)
        adopted = _AdoptedCall(call.callee.function, call.positional_names)
        if self._stops_at_call:
            return Inputs(inputs.values, positional=False, adopted=adopted)

        def detach_unless_differentiated(name: str, tensor: torch.Tensor) -> torch.Tensor:
            """Return an input as it is if the test takes its gradient, and else detached."""
            if capture.differentiated_outputs and (not reference or reference.is_differentiable_in(name)):
                return tensor
            return tensor.detach()

        adopted.output_structure = capture.output_structure
        adopted.differentiated_outputs = capture.differentiated_outputs
        adopted.reference = reference
        return Inputs(inputs.map_values(detach_unless_differentiated).values, positional=False, adopted=adopted)

    def bind(self, inputs: Inputs) -> Callable[[], Any]:
        """Return a function that calls the kernel on these inputs, and gives the part of its result that is tested."""
        adopted: _AdoptedCall = inputs.adopted
        function = self._kernel if self._is_peer else adopted.function
        written = self.written_arguments
        if self._stops_at_call and not inputs.tensors_of(written).keys() & inputs.differentiable.keys():
            return adopted.bind(function, inputs)  # it may be timed, so nothing is added to the call
        return lambda: adopted.restrict_to_tested(adopted.bind(function, inputs.writable(written))())

    def reference(self, key: str = "reference") -> Callable[[Inputs], Any]:
        """Return a function that computes the operator's expected result from inputs.

        `key` is the manifest's key "reference" or "truth". For "reference", the function repeats the test's own
        computation, if that was extracted. Otherwise it calls the function that the manifest names under `key`.
        """

        def run_reference(inputs: Inputs) -> Any:
            """Return the expected result for these inputs, and update those that the operator writes in place."""
            adopted: _AdoptedCall = inputs.adopted
            if key != "reference" or not adopted.reference:
                return adopted.restrict_to_tested(adopted.bind(self._import_manifest_function(key), inputs)())
            results = adopted.reference.run(inputs.tensors)
            for name in results.keys() & inputs.tensors.keys():
                inputs.tensors[name].detach().copy_(results[name].detach())
            return adopted.restrict_to_tested(adopted.output_structure, results)

        return run_reference

    def remarks_on(self, inputs: Inputs) -> list[str]:
        """Return a report message for each output that is checked only in part, since its test compares no more."""
        adopted: _AdoptedCall = inputs.adopted
        if not adopted.reference:
            return []
        return [
            f"only the part of {name} that its test compares was checked"
            for name, expected in adopted.reference.expected.items()
            if expected.compared_fraction < 1
        ]

    def _import_manifest_function(self, key: str) -> Callable[..., Any]:
        """Import and return the function that the operator's manifest entry names under `key`, such as "reference".

        The global settings that its module makes on import are not applied to the case, since the module may be a test.
        """
        return import_callable(getattr(self.operator, key), f"ops.{self.operator.name}.{key}")

    def _require_captured_call(self, outcome: ReplayOutcome, capture: CallCapture) -> None:
        """Raise if the replayed test or script was skipped, is gone, raised an error, or did not make the case's call.

        An assertion that fails after the call has returned is no error here.
        """
        caller = self._caller
        if outcome.skip_reason:
            raise Skip(f"{caller.name} is skipped: {outcome.skip_reason}", Reason.SKIPPED_BY_PROJECT)
        if outcome.error and not (capture.has_returned and outcome.has_failed_assertion):
            raise ProjectError("kernel" if capture.captured else "input maker", outcome.error)
        if not outcome.was_found and not self.case.found_in:
            entry = f"ops.{self.operator.name}"
            raise BadManifest(f"{entry}: {caller.name} does not exist; remove its case, or adopt its folder")
        if not capture.captured:
            raise LookupError(f"{caller.name} no longer makes this call of {self.operator.kernel.path}")

    def _extract_reference(self, tape: Tape, call: WatchedCall) -> ExtractedReference | None:
        """Return the operations by which the test recorded on `tape` computes an operator `call`'s expected results.

        Return None if the manifest names a reference function that the test does not use. Raise if the reference is to
        come from the test, and the test has no usable one.
        """
        manifest_path = str(self.operator.reference)
        try:
            reference = extract_reference(tape, call.input_values, call.result_values)
        except NoReference as refusal:
            if manifest_path != REFERENCE_FROM_TEST:
                return None
            raise ProjectError("reference", LookupError(f"{self._caller.name} {refusal}")) from None
        if manifest_path == REFERENCE_FROM_TEST:
            return reference
        is_imported = manifest_path.partition(":")[0] in sys.modules
        if is_imported and any(path_resolves_to(manifest_path, step.identity) for step in reference.steps):
            return reference
        return None


def open_subject(
    case: Case, backend: Backend, seed: int, importer: Importer, peer: str | None = None, is_timed: bool = False
) -> Subject:
    """Import a case's kernel, and return a `Subject`, the object that makes the case's inputs and calls the kernel.

    `peer` names a rival implementation to load instead. A case that came from a test or a script gets an
    `AdoptedSubject`, which runs that again for its inputs. With `is_timed`, it runs a test only up to the call.
    """
    if case.is_adopted:
        return AdoptedSubject(case, backend, seed, importer, peer, is_timed)
    return Subject(case, backend, seed, peer, importer.load)

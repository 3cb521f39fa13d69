"""Makes an adopted call again outside its test, to see what it writes and whether its test's reference holds."""

from typing import NamedTuple

from msgspec.structs import replace

from ...backends.triton import interpreter
from ...backends.triton.autotuning import forcing_config
from ...backends.triton.launches import uses_tf32, watching_launches
from ...checks.call import KernelCall
from ...checks.large_cases import open_trial
from ...checks.oracle.kernel_as_reference import make_reference
from ...checks.oracle.observation import are_bitwise_equal, is_gradient
from ...harness.blame import ProjectError, Skip
from ...harness.inputs import Inputs
from ...harness.subject import INCOMING_GRADIENT
from ...records.adoption import REFERENCE_FROM_TEST, Rehearsal
from ...records.case import argument_of
from .calls import describe_inputs
from .references.extraction import ExtractedReference, NoReference, extract_reference
from .references.tape import Tape, are_close
from .subject import AdoptedSubject, CallCapture


class _ObservedEffects(NamedTuple):
    """What one call of a kernel did, besides returning its result."""

    # The names of the arguments that it wrote.
    written_in_forward: set[str]
    written_in_either_pass: set[str]
    uses_tf32: bool


def rehearse(subject: AdoptedSubject) -> Rehearsal:
    """Capture one operator call from its test or script, and repeat it alone to learn how it can be checked.

    `subject` is the loaded case that names the call. Return which arguments it writes, and whether its test has a
    usable reference computation. Raise if the call cannot be made at all, even without a reference.
    """
    tape = None if subject.case.caller.is_script else Tape()
    capture = subject.capture_call(tape)
    call = capture.call
    written_in_test = {name: value for name, value in call.result_values.items() if name in call.input_values}
    reference = None
    no_reference_reason = "only a script calls it"
    checked_by_test: set[str] = set()
    compared: set[str] = set()
    if tape:
        checked_by_test = {
            argument_of(name) for name in written_in_test if tape.is_checked_by_test(written_in_test[name])
        }
        try:
            reference = extract_reference(tape, call.input_values, call.result_values)
        except NoReference as refusal:
            no_reference_reason = f"its test {refusal}"
        else:
            compared = {argument_of(name) for name in written_in_test.keys() & reference.expected.keys()}

    inputs = subject.build_inputs(capture, None)
    effects = _observe_effects(subject, inputs)
    if tape and reference:
        no_reference_reason = _explain_untrusted_reference(
            subject, capture, reference, tape, compared, effects.written_in_either_pass
        )
    # Without a reference, nothing says which writes of the forward pass are intended, so all are taken to be.
    intended = (effects.written_in_forward if no_reference_reason else checked_by_test) | compared
    return Rehearsal(
        params=describe_inputs(inputs),
        uses_tf32=effects.uses_tf32,
        has_failed_its_test=bool(tape and tape.has_test_failed),
        written=sorted(intended),
        compared=[] if no_reference_reason else sorted(compared),
        overwritten=sorted(effects.written_in_either_pass - intended),
        no_reference_because=no_reference_reason,
    )


def _observe_effects(subject: AdoptedSubject, inputs: Inputs) -> _ObservedEffects:
    """Run the kernel forward and backward. Return which arguments it writes, and whether it multiplies in TF32."""
    subject = _copy_subject(subject, reference=None, mutates=[], destroys=list(inputs.values))
    has_used_tf32 = False

    def on_launch(_: object, compiled: object, *__: object) -> None:
        """Note whether a launched Triton kernel uses TF32."""
        nonlocal has_used_tf32
        has_used_tf32 |= uses_tf32(compiled)

    def find_written_arguments(call: KernelCall) -> set[str]:
        """Return the names of the arguments that differ from the original inputs after a call."""
        after = call.inputs.tensors
        return {
            argument_of(name) for name, tensor in inputs.tensors.items() if not are_bitwise_equal(tensor, after[name])
        }

    interpreter.log.default_precision_dot = interpreter.log.tf32_dot = False  # the test has made other calls
    with forcing_config(0), watching_launches(on_launch):
        kernel_as_reference = make_reference(subject, inputs)
        kernel_as_reference.compute_yardstick()  # it draws the incoming gradients
        call = KernelCall(subject, inputs, kernel_as_reference.incoming, None).forward()
        written_in_forward = find_written_arguments(call)
        written_in_either_pass = find_written_arguments(call.backward())
    if not all(
        are_bitwise_equal(call.given_incoming[name].to(used.dtype), used) for name, used in call.incoming.items()
    ):
        written_in_either_pass.add(INCOMING_GRADIENT)
    return _ObservedEffects(written_in_forward, written_in_either_pass, has_used_tf32)


def _explain_untrusted_reference(
    subject: AdoptedSubject,
    capture: CallCapture,
    reference: ExtractedReference,
    tape: Tape,
    compared: set[str],
    written: set[str],
) -> str:
    """Repeat a test's reference computation outside the test, and return why it cannot be trusted, or "" if it can.

    That the kernel is wrong is no reason. `subject` is the loaded case, `capture` holds the call's arguments, and
    `tape` is the recording of the test. `written` are the arguments that the kernel writes, and `compared` those of
    them that the test compares.
    """
    if reference.is_ambiguous:
        return "its test gives several inputs the same values, so nothing says which is which in the reference"
    if not reference.agrees and not tape.has_test_failed:
        return "its test passes, although what it sets beside the result is far from it"
    subject = _copy_subject(subject, REFERENCE_FROM_TEST, mutates=sorted(compared), destroys=sorted(written - compared))
    try:
        with forcing_config(0):
            trial = open_trial(subject, subject.build_inputs(capture, reference), guarded=False)
            truths = {name: truth for name, truth in trial.answer.truth.items() if not is_gradient(name)}
            pairs = [(trial.actual.get(name), truth) for name, truth in truths.items() if truth is not None]
    except (ProjectError, Skip) as refusal:
        if isinstance(refusal, ProjectError) and refusal.is_fatal:
            raise
        return f"its test's reference cannot be worked out again: {str(refusal).splitlines()[0]}"
    if reference.agrees and not all(actual is not None and are_close(actual, truth) for actual, truth in pairs):
        return "its test's reference gives something else when it is worked out again"
    return ""


def _copy_subject(
    subject: AdoptedSubject, reference: str | None, mutates: list[str], destroys: list[str]
) -> AdoptedSubject:
    """Copy a loaded case, setting its operator's reference and the arguments that it may update or overwrite."""
    copy = subject.without_reference()
    copy.operator = replace(copy.operator, reference=reference, mutates=mutates, destroys=destroys)
    copy.case = replace(copy.case, operator=copy.operator)
    return copy

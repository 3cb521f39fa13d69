"""Makes an adopted call again outside its test, to see what it writes and whether its test's reference holds."""

from msgspec.structs import replace

from ...backends.triton import interpreter
from ...backends.triton.autotuning import forcing_config
from ...backends.triton.launches import uses_tf32, watching_launches
from ...checks.call import Call
from ...checks.oracle.observation import identical, is_gradient
from ...checks.oracle.stand_in import reference_for
from ...checks.sampled import open_trial
from ...harness.blame import Raised, Skip
from ...harness.inputs import Inputs
from ...harness.subject import INCOMING_GRADIENT
from ...records.adoption import THE_TESTS_OWN, Rehearsal
from ...records.case import argument_of
from .calls import describe
from .references.recipe import NoReference, Recipe
from .references.tape import Tape, are_close
from .subject import AdoptedSubject, Capture


def rehearse(subject: AdoptedSubject) -> Rehearsal:
    """Raises if the call cannot be made, even without a reference."""
    tape = None if subject.case.caller.is_script else Tape()
    capture = subject.capture(tape)
    call = capture.call
    written = {name: value for name, value in call.results.items() if name in call.given}
    recipe, why = None, "only a script calls it"
    if tape:
        try:
            recipe, why = Recipe(tape, call.given, call.results), ""
        except NoReference as refusal:
            why = f"its test {refusal}"

    looked_at = {argument_of(name) for name, value in written.items() if tape and tape.is_looked_at(value)}
    compared = sorted({argument_of(name) for name in written.keys() & recipe.expected.keys()}) if recipe else []
    inputs = subject.inputs_of(capture, None)
    forward, both_passes, is_tf32 = _writes(subject, inputs)
    if tape and recipe:
        why = _objection(subject, capture, recipe, tape, compared, sorted(both_passes))
    # Without a reference, nothing says which writes of the forward pass are meant, so all are taken to be.
    meant = looked_at if not why else forward
    return Rehearsal(
        params=describe(inputs),
        uses_tf32=is_tf32,
        has_failed_its_test=bool(tape and tape.has_failed),
        written=sorted(meant | set(compared)),
        compared=[] if why else compared,
        overwritten=sorted(both_passes - meant - set(compared)),
        no_reference_because=why,
    )


def _writes(subject: AdoptedSubject, inputs: Inputs) -> tuple[set[str], set[str], bool]:
    """Call the kernel. Give what its forward pass writes, what both passes do, and whether it multiplies in TF32."""
    subject = _with(subject, None, [], list(inputs.values))
    is_tf32 = False

    def note(_: object, compiled: object, *__: object) -> None:
        nonlocal is_tf32
        is_tf32 |= uses_tf32(compiled)

    def changed(call: Call) -> set[str]:
        now = call.inputs.tensors
        return {argument_of(name) for name, tensor in inputs.tensors.items() if not identical(tensor, now[name])}

    interpreter.log.default_precision_dot = interpreter.log.tf32_dot = False  # the test has made other calls
    with forcing_config(0), watching_launches(note):
        stand_in = reference_for(subject, inputs)
        stand_in.yardstick()  # it draws the incoming gradients
        call = Call(subject, inputs, stand_in.incoming, None).forward()
        forward = changed(call)
        both_passes = changed(call.backward())
    if not all(identical(call.given_incoming[name].to(used.dtype), used) for name, used in call.incoming.items()):
        both_passes.add(INCOMING_GRADIENT)
    return forward, both_passes, is_tf32


def _objection(
    subject: AdoptedSubject, capture: Capture, recipe: Recipe, tape: Tape, compared: list[str], written: list[str]
) -> str:
    """Say why a test's reference cannot be trusted outside the test. That the kernel is wrong is no reason."""
    if recipe.is_a_guess:
        return "its test gives several inputs the same values, so nothing says which is which in the reference"
    if not recipe.agrees and not tape.has_failed:
        return "its test passes, although what it sets beside the result is far from it"
    subject = _with(subject, THE_TESTS_OWN, compared, [name for name in written if name not in compared])
    try:
        with forcing_config(0):
            trial = open_trial(subject, subject.inputs_of(capture, recipe), guarded=False)
            truths = {name: truth for name, truth in trial.answer.truth.items() if not is_gradient(name)}
            pairs = [(trial.actual.get(name), truth) for name, truth in truths.items() if truth is not None]
    except (Raised, Skip) as refusal:
        if isinstance(refusal, Raised) and refusal.ends_the_case:
            raise
        return f"its test's reference cannot be worked out again: {str(refusal).splitlines()[0]}"
    if recipe.agrees and not all(actual is not None and are_close(actual, truth) for actual, truth in pairs):
        return "its test's reference gives something else when it is worked out again"
    return ""


def _with(subject: AdoptedSubject, reference: str | None, mutates: list[str], destroys: list[str]) -> AdoptedSubject:
    other = subject.without_reference()
    other.operator = replace(other.operator, reference=reference, mutates=mutates, destroys=destroys)
    other.case = replace(other.case, operator=other.operator)
    return other

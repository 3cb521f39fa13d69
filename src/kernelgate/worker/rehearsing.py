"""Makes a borrowed call again outside its test, to see what it writes and reaches, and whether its reference holds."""

from ..borrowing.tape import are_close
from ..checks.oracle.observation import identical, is_gradient
from ..harness.importing import Importer
from ..harness.inputs import argument_of
from ..harness.subject import INCOMING_GRADIENT, Subject
from ..records.borrowed import Rehearsed
from .covering import covered_call


def rehearse(subject: Subject, importer: Importer) -> Rehearsed:
    inputs = subject.make_inputs()
    reach, call, expected = covered_call(subject, inputs, importer)
    written = {argument_of(name) for name, it in inputs.tensors.items() if not identical(it, call.inputs.tensors[name])}
    if not all(identical(call.given_incoming[name].to(it.dtype), it) for name, it in call.incoming.items()):
        written.add(INCOMING_GRADIENT)
    pairs = [(call.seen.get(name), it) for name, it in expected.items() if it is not None and not is_gradient(name)]
    agrees = all(actual is not None and are_close(actual, wanted) for actual, wanted in pairs)
    return Rehearsed(sorted(written), reach.reached, agrees)

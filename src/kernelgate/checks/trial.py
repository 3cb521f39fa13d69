"""What the checks of one case share: its inputs, the right answer, and ways to call and judge the kernel."""

from collections.abc import Iterator
from functools import cached_property

from ..harness.blame import acting
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..records.result import Finding
from .mismatch import form_mismatch, value_mismatch
from .observation import Incoming, Observation, copies_of, is_gradient, observe
from .oracle import Oracle


class Trial:
    def __init__(self, subject: Subject, inputs: Inputs) -> None:
        self.subject = subject
        # Never passed to anyone, so they stay as they were made.
        self.inputs = inputs
        self.oracle = Oracle(subject, inputs)

    @cached_property
    def actual(self) -> Observation:
        """The kernel's answer to an ordinary call."""
        return self.run()

    def run(self, inputs: Inputs | None = None, incoming: Incoming | None = None) -> Observation:
        """Call the kernel, forward and backward; by default on fresh copies of the case's own tensors."""
        inputs = inputs or self.inputs.copy()
        with acting("kernel"):
            call = self.subject.bind(inputs)
            self.subject.reseed()
            return observe(call, inputs, incoming or copies_of(self.oracle.incoming), self.subject.operator.mutates)

    def judge(self, check: str, seen: Observation) -> Iterator[Finding]:
        """A finding for each tensor of the right answer, and for each that should not be there."""
        for name, tolerance in self.oracle.tolerances.items():
            actual = seen.get(name)
            if actual is None and is_gradient(name) and not tolerance.truth.any():
                yield Finding(check, "passed", tensor=name)
            elif actual is None:
                what = "missing gradient" if is_gradient(name) else "missing output"
                yield Finding(check, "failed", f"{what}: the reference has {name}, and the kernel gives none", name)
            elif mismatch := form_mismatch(name, actual, tolerance):
                yield Finding(check, "failed", mismatch, name)
            else:
                deviation = tolerance.deviation(actual)
                message = "" if deviation.passes else value_mismatch(name, actual, tolerance, deviation)
                yield Finding(check, "failed" if message else "passed", message, name, deviation.error, deviation.limit)
        for name, actual in seen.items():
            if name not in self.oracle.tolerances and actual is not None and (not is_gradient(name) or actual.any()):
                yield Finding(check, "failed", f"the kernel gives {name}, and the reference does not", name)

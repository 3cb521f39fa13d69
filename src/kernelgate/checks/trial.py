"""What the checks of one case share: its inputs, the right answer, and ways to call and judge the kernel."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ..harness.blame import Raised, during
from ..harness.guards import Fills
from ..harness.inputs import Inputs
from ..harness.refusal import is_deliberate
from ..harness.subject import Subject
from .call import Call
from .oracle.answer import Answer, Judgement
from .oracle.observation import Observation, Tensors, differing
from .sampler import Sampler

_POISON = Fills()
# Some checks hold six copies of the inputs.
_LARGEST_TO_VARY = 2 << 30


class NotApplicable(Exception):
    """Raised by a check, with the reason."""


@dataclass(frozen=True)
class Fault:
    kind: str
    detail: str
    # For --dump. Without an answer, the case's own is meant.
    call: Call | None = None
    answer: Answer | None = None
    # As in a finding. The errors of `call` are added to it.
    severity: Mapping[str, float] = field(default_factory=dict)


class Trial:
    is_sampled = False
    remark = ""

    def __init__(self, subject: Subject, inputs: Inputs, guarded: bool = True) -> None:
        self.subject = subject
        # Never passed to anyone, so they stay as they were made.
        self.inputs = inputs
        self.unguarded_because = "" if guarded else "the sanitizer watches memory in its place"
        self.quickest_call = math.inf
        self.answer = self._work_out_answer()
        self.incoming: Tensors = self.answer.incoming
        self.answer.add_noise()

    @property
    def is_large(self) -> bool:
        return self.is_sampled or self.inputs.stored_bytes > _LARGEST_TO_VARY

    @cached_property
    def ordinary(self) -> Call:
        """The kernel's first call."""
        try:
            return self.run()
        except Raised as raised:
            if self.unguarded_because or raised.ends_the_case or not self._guards_break_it():
                raise
            self.unguarded_because = f"the kernel cannot run with its allocations watched: {raised}"
            return self.run()

    @property
    def actual(self) -> Observation:
        return self.shown(self.ordinary)

    @cached_property
    def judgements(self) -> list[Judgement]:
        return self.sampler.revised(self._one_calls) if self.sampler else self._one_calls

    @cached_property
    def sampler(self) -> Sampler | None:
        """What judges the random tensors that one call cannot."""
        if self.is_large or not self.subject.case.has_reference:
            return None
        return Sampler.if_needed(self.subject, self.inputs, self.answer, self._one_calls)

    @cached_property
    def _one_calls(self) -> list[Judgement]:
        return self.answer.judge(self.actual)

    @property
    def is_right(self) -> bool:
        return not any(each.kind for each in self.judgements)

    def begin(
        self, inputs: Inputs | None = None, incoming: Tensors | None = None, fills: Fills | None = _POISON
    ) -> Call:
        """Set up a call without making it, by default with the case's own tensors."""
        # Otherwise reseeding would only hide that the kernel's result varies from call to call.
        if self.answer.is_random or not self.subject.case.has_reference:
            self.subject.reseed()
        incoming = self.incoming if incoming is None else incoming
        return Call(self.subject, inputs or self.inputs, incoming, None if self.unguarded_because else fills)

    def run(self, inputs: Inputs | None = None, incoming: Tensors | None = None, fills: Fills | None = _POISON) -> Call:
        call, started = self.begin(inputs, incoming, fills), time.perf_counter()
        call.forward().backward()
        self.quickest_call = min(self.quickest_call, time.perf_counter() - started)
        return call.finish()

    def run_unless_refused(self, inputs: Inputs, circumstance: str) -> Call | None:
        """Call the kernel on varied inputs, which it may decline with a `raise` or an `assert` of its own."""
        with during(circumstance=circumstance):
            try:
                return self.run(inputs)
            except Raised as raised:
                if raised.ends_the_case or not is_deliberate(raised.error):
                    raise
                return None

    def shown(self, call: Call) -> Observation:
        """The part of a call's results that the answer covers."""
        return call.seen

    def objection(self, call: Call, answer: Answer | None = None, names: Collection[str] | None = None) -> str:
        """What is wrong with a call, if anything."""
        if call.stray_writes:
            return f"it wrote {', '.join(call.stray_writes)}"
        seen = self.shown(call)
        if answer is None and self.is_right:
            candidates = (seen.keys() | self.actual.keys()) if names is None else names
            names = differing(seen, self.actual, candidates)
        judgements = (answer or self.answer).judge(seen, names)
        if self.sampler and any(each.tensor in self.sampler.names for each in judgements):
            judgements = self._sampler_for(call, answer).revised(judgements)
        return "; ".join(each.detail for each in judgements if each.kind)

    def answer_if_defined(self, variation: str, inputs: Inputs, incoming: Tensors) -> Answer | None:
        """Work out the answer for varied inputs, unless the reference refuses them."""
        return self.subject.unless_refused(variation, lambda: Answer(self.subject, inputs, incoming, variation))

    def _sampler_for(self, call: Call, answer: Answer | None) -> Sampler:
        assert self.sampler is not None
        return self.sampler if call.given is self.inputs else self.sampler.on(call.given, answer or self.answer)

    def _work_out_answer(self) -> Answer:
        return Answer(self.subject, self.inputs)

    def _guards_break_it(self) -> bool:
        """Whether the guards themselves make the kernel raise, and not the poison or its being the first call."""

        def raises(fills: Fills | None) -> bool:
            try:
                self.run(fills=fills)
            except Raised:
                return True
            return False

        return raises(Fills(0, 0)) and not raises(None)

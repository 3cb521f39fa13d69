"""Chooses, of all the calls that were seen, the few that an operator's cases are to be."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..manifest.values import case_id
from ..records.borrowed import THE_TESTS_OWN, Rehearsed, SeenCall
from ..records.case import Callee, Case, Kind, Operator
from ..records.requests import Rehearse, Reply
from ..run.target import Target

_MOST_REHEARSED, _MOST_CHECKED, _MOST_TIMED_A_PROGRAM = 10, 6, 6
# The checks hold many copies of the inputs, and work the reference out in float64.
_LARGEST_TO_CHECK = 32 << 20


@dataclass(eq=False)
class Choice:
    """What becomes of one kernel's calls. `entry` is its operator, if the manifest has it already."""

    kernel: str
    calls: list[SeenCall]
    entry: Operator | None = None
    rehearsals: dict[str, Rehearsed] = field(default_factory=dict)
    # Why calls cannot be made outside their tests.
    troubles: list[str] = field(default_factory=list)

    @property
    def checked(self) -> list[SeenCall]:
        return covering(self._usable(self.candidates), self.features, _MOST_CHECKED)

    @property
    def timed(self) -> list[SeenCall]:
        return self._usable(self.largest)

    @property
    def reference(self) -> str | None:
        references = {call.reference for call in self._of_tests}
        return (
            self.entry.reference
            if self.entry
            else references.pop()
            if len(references) == 1
            else THE_TESTS_OWN
            if references
            else None
        )

    @property
    def candidates(self) -> list[SeenCall]:
        """The calls worth a rehearsal: some for every trait, and then a spread of sizes, which may reach other code."""
        calls = sorted(self._of_tests or self._of_programs, key=lambda call: call.input_bytes)
        calls = [call for call in calls if call.input_bytes <= _LARGEST_TO_CHECK] or calls[:1]
        chosen = covering(calls, lambda call: set(call.traits), _MOST_REHEARSED)
        sizes = list({call.input_bytes: call for call in calls if call not in chosen}.values())
        return [*chosen, *_spread(sizes, min(_MOST_REHEARSED - len(chosen), 3))]

    @property
    def largest(self) -> list[SeenCall]:
        """The tests' largest call, and a spread of each program's."""
        by_program = defaultdict(list)
        for call in sorted(self._of_programs, key=lambda call: call.input_bytes):
            by_program[call.params["program"]].append(call)
        # Of two that are equally large, the one with a backward pass times more.
        tested = sorted(self._of_tests, key=lambda call: (-call.input_bytes, not call.is_differentiated))[:1]
        return tested + [call for calls in by_program.values() for call in _spread(calls, _MOST_TIMED_A_PROGRAM)]

    def features(self, call: SeenCall) -> set[Hashable]:
        rehearsal = self.rehearsals.get(_key(call))
        return {*call.traits, *(rehearsal.reached if rehearsal else ())}

    def written(self) -> tuple[list[str], list[str]]:
        """Give the arguments that are results, and those that are scratch."""
        calls = [*self.checked, *self.timed]
        forward = {name for call in calls for name in call.written}
        results = {name for call in calls for name in call.compared} if self.reference else forward
        every = forward.union(*(self.rehearsals[_key(call)].written for call in calls))
        return sorted(results), sorted(every - results)

    def unrehearsed(self) -> list[tuple[SeenCall, Kind]]:
        calls: dict[str, tuple[SeenCall, Kind]] = {_key(call): (call, "perf") for call in self.largest}
        calls |= {_key(call): (call, "correctness") for call in self.candidates}
        return [each for key, each in calls.items() if key not in self.rehearsals]

    def learn(self, call: SeenCall, reply: Reply[Rehearsed]) -> None:
        """Note a rehearsal. A call whose reference fails there may still do without one."""
        why = reply.result.message.partition("\n")[0]
        if reply.answer and (reply.answer.agrees or not call.reference):
            self.rehearsals[_key(call)] = reply.answer
        elif call.reference and (reply.answer or reply.result.verdict == "error"):
            why = f"its test's reference cannot be worked out again: {why or 'it comes out far from the kernel'}"
            self.calls[self.calls.index(call)] = replace(call, reference=None, compared=[], no_reference_because=why)
        else:
            self.calls.remove(call)
            self.troubles.append(why)

    @property
    def _of_tests(self) -> list[SeenCall]:
        """The calls that one entry can have. Those with a reference go first, and then those of tests that pass."""
        calls = [call for call in self.calls if "test" in call.params]
        if self.entry and self.entry.reference:
            calls = [it for it in calls if it.reference and self.entry.reference in (THE_TESTS_OWN, it.reference)]
        calls = [call for call in calls if call.reference] or calls
        return [call for call in calls if not call.is_from_a_failing_test] or calls

    @property
    def _of_programs(self) -> list[SeenCall]:
        return [call for call in self.calls if "program" in call.params]

    def _usable(self, calls: Iterable[SeenCall]) -> list[SeenCall]:
        return [call for call in calls if _key(call) in self.rehearsals]


def rehearse(target: Target, choices: Sequence[Choice]) -> None:
    """Rehearse the calls that may become cases. One that fails makes room for another, twice over."""
    for _ in range(3):
        wanted = [(choice, call, _as_case(call, kind)) for choice in choices for call, kind in choice.unrehearsed()]
        replies = target.replies(
            "rehearsing", lambda it: Rehearse(it[2], target.seed), wanted, lambda it: target.hint(it[2])
        )
        for (choice, call, _case), reply in sorted(replies, key=lambda each: each[0][2].id):
            choice.learn(call, reply)


def covering(calls: Sequence[SeenCall], features: Callable[[SeenCall], set[Hashable]], most: int) -> list[SeenCall]:
    """Take the call that adds the most features, and the smaller of equals, until nothing is added."""
    chosen: list[SeenCall] = []
    missing = set().union(*map(features, calls))
    while missing and len(chosen) < most:
        chosen.append(best := max(calls, key=lambda call: (len(missing & features(call)), -call.input_bytes)))
        missing -= features(best)
    return chosen


def _spread(calls: Sequence[SeenCall], most: int) -> list[SeenCall]:
    """Take some evenly, and always the last."""
    if len(calls) <= most:
        return list(calls)
    return [calls[len(calls) - 1 - step * (len(calls) - 1) // max(most - 1, 1)] for step in reversed(range(most))]


def _key(call: SeenCall) -> str:
    return case_id(call.kernel, call.params)


def _as_case(call: SeenCall, kind: Kind) -> Case:
    # Each test is asked for its own reference, since the folders of a named one are not in the manifest yet.
    reference = THE_TESTS_OWN if call.reference and kind == "correctness" else None
    scratch = [name for name in call.written if name not in call.compared]
    operator = Operator(call.kernel, Callee(call.kernel), reference, None, mutates=call.compared, destroys=scratch)
    return Case(_key(call), kind, operator, call.params, tf32=call.uses_tf32)

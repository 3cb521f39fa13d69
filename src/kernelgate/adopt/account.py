"""Words what `adopt` saw, what it could not pair or guard, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..report.wording import counted
from .choosing import Choice
from .watching import Sightings

_WRONG_RESULTS = {"zeros": "zeros", "scaled": "a result 5% off"}
_MOST_LISTED = 3


def remarks(seen: Sightings, choices: Sequence[Choice]) -> Iterator[str]:
    guarded = [choice for choice in choices if choice.checked or choice.timed]
    ran = sum(test in seen.watched for test in seen.collected.tests)
    paired = sum(bool(choice.reference) for choice in guarded)
    watched = [f"{ran} of {counted(len(seen.collected.tests), 'test')}"] * bool(seen.collected.tests)
    watched += [counted(len(seen.watched) - ran, "program")] * (len(seen.watched) > ran)
    guards = f"They guard {counted(len(guarded), 'operator')}, {paired} with a reference"
    yield f"Watched {' and '.join(watched) or 'no test'}. {guards}."
    for choice in guarded:
        if not choice.reference:
            reasons = [call.no_reference_because for call in choice.calls if call.no_reference_because]
            yield f"No reference for {choice.kernel}: {_commonest(reasons) or 'its entry in the manifest names none'}."
        if not choice.entry and (scratch := choice.written()[1]):
            advice = "`destroys` allows that, so remove it if this is a fault"
            yield f"{choice.kernel} overwrites {', '.join(scratch)}, which no test compares; {advice}."
    yield from _not_guarded(seen, choices, {choice.kernel for choice in guarded})
    yield from _tests_that_cannot_fail(seen)
    yield from _tests_that_gave_nothing(seen)


def _not_guarded(seen: Sightings, choices: Sequence[Choice], guarded: set[str]) -> Iterator[str]:
    reasons = {path: why for each in seen.watched.values() for path, why in each.left_out.items()}
    for choice in choices:
        unlike = "its tests do not use the reference that the manifest names"
        reasons[choice.kernel] = (
            f"it cannot be called outside its test: {_commonest(choice.troubles)}" if choice.troubles else unlike
        )
    yield from (f"Not guarded: {path}, as {why}." for path, why in reasons.items() if path not in guarded)
    launched = {name for each in seen.watched.values() for call in each.calls for name in call.launched}
    if strays := sorted({name for each in seen.watched.values() for name in each.strays} - launched):
        yield f"Not guarded: {_some(strays)}, which only the tests' own code launches, and no function of the project."


def _tests_that_cannot_fail(seen: Sightings) -> Iterator[str]:
    weak = defaultdict(list)
    for test, watched in seen.watched.items():
        for path, wrong in watched.tolerated.items():
            weak[test.partition("[")[0], path, wrong].append(test)
    for (function, path, wrong), tests in weak.items():
        which = tests[0] if len(tests) == 1 else f"{function}, in {len(tests)} of its cases,"
        yield f"Weak test: {which} cannot fail when {path} gives {_WRONG_RESULTS[wrong]}."


def _tests_that_gave_nothing(seen: Sightings) -> Iterator[str]:
    yield from (f"{file} could not be collected: {why}" for file, why in seen.collected.broken.items())
    troubled = defaultdict(list)
    for test, watched in seen.watched.items():
        if watched.trouble:
            troubled[
                "Skipped" if watched.is_skipped else "Did not pass", watched.trouble.partition("\n")[0][:200]
            ].append(test)
    for (how, why), tests in troubled.items():
        yield f"{how}: {_some(tests)}: {why}"
    if idle := [test for test, it in seen.watched.items() if not (it.calls or it.trouble or it.left_out or it.strays)]:
        yield f"No call of an operator was seen in {_some(idle)}."


def _commonest(reasons: Iterable[str]) -> str:
    return next((reason for reason, _ in Counter(reasons).most_common(1)), "")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)

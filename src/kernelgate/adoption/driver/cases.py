"""Turns chosen calls into cases. A rehearsal of each shows what it writes, and whether its test has a reference."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ...manifest.contracts import Contract
from ...manifest.values import call_id
from ...records.adoption import THE_TESTS_OWN, Rehearsal, SeenCall
from ...records.case import Case, Device, Kind, Mode
from ...records.requests import Rehearse
from ...records.result import Result
from ...records.tree import Tree
from ...run.testbed import Testbed
from . import choosing

# A call that cannot be made outside its test makes room for another, so many times.
_ROUNDS = 3
# A call's rehearsal, or the result that says why it has none.
Rehearsed = Rehearsal | Result


@dataclass(frozen=True)
class Choice:
    call: SeenCall
    kind: Kind


def choose(
    testbed: Testbed, calls: Sequence[SeenCall], rehearse: Callable[[list[SeenCall]], dict[str, Rehearsed]]
) -> tuple[list[Choice], dict[str, Rehearsed]]:
    """Choose the calls that are to be cases, and rehearse them. Those whose rehearsal failed come last."""
    groups = defaultdict(list)
    for call in calls:
        if not call.obstacle:
            groups[call.caller.file, call.caller.is_script, call.kernel].append(call)
    tested = {call.kernel for call in calls if not call.caller.is_script}
    rehearsed: dict[str, Rehearsed] = {}
    tried: dict[tuple[str, Kind], Choice] = {}
    choices: list[Choice] = []
    for _ in range(_ROUNDS):
        choices = [
            choice for group in groups.values() for choice in _choices(testbed, _still_useful(group, rehearsed), tested)
        ]
        tried |= {(choice.call.key, choice.kind): choice for choice in choices}
        new = {choice.call.key: choice.call for choice in choices if choice.call.key not in rehearsed}
        rehearsed |= rehearse(list(new.values()))
    usable = [choice for choice in choices if isinstance(rehearsed[choice.call.key], Rehearsal)]
    failed = [choice for choice in tried.values() if isinstance(rehearsed[choice.call.key], Result)]
    return usable + failed, rehearsed


def _choices(testbed: Testbed, calls: Sequence[SeenCall], tested: Collection[str]) -> Iterator[Choice]:
    if not calls:
        return
    options, op = testbed.options, testbed.project.contracts.name_of(calls[0].kernel)
    checked = choosing.to_check(calls, testbed.plan.lines)
    timed = choosing.to_time(calls)
    if options.case_ids:  # it may have been chosen for a line that had changed then
        named = {case_id.rpartition("/")[0] for case_id in options.case_ids}
        checked = _first_of_each(op, (*checked, *calls), options.case_ids)
        timed = _first_of_each(op, (*timed, *calls), named)
    # A script that the manifest names by itself also gives checks to an operator that no test calls.
    caller = calls[0].caller
    is_checked = not caller.is_script or (caller.name in testbed.project.benchmarks and calls[0].kernel not in tested)
    if "correctness" in options.kinds and is_checked:
        yield from (Choice(call, "correctness") for call in checked)
    if "perf" in options.kinds or options.command == "adopt":  # which says how each operator will be timed
        yield from (Choice(call, "perf") for call in timed)


def _first_of_each(op: str, calls: Iterable[SeenCall], ids: Collection[str]) -> list[SeenCall]:
    first: dict[str, SeenCall] = {}
    for call in calls:
        first.setdefault(call_id(op, call.params), call)
    return [call for case_id, call in first.items() if case_id in ids]


def _still_useful(calls: Sequence[SeenCall], rehearsed: dict[str, Rehearsed]) -> list[SeenCall]:
    """Leave out the calls that failed, and those without a reference where another test makes the same call."""
    calls = [call for call in calls if not isinstance(rehearsed.get(call.key), Result)]
    unpaired = {call.key for call in calls if getattr(rehearsed.get(call.key), "no_reference_because", "")}
    promising = {repr(call.params) for call in calls if call.key not in unpaired}
    return [call for call in calls if call.key not in unpaired or repr(call.params) not in promising]


def rehearse(testbed: Testbed, calls: Sequence[SeenCall], tree: Tree | None = None) -> dict[str, Rehearsed]:
    """Rehearse calls in the work tree or another."""
    replies = testbed.replies(
        "rehearsing the base" if tree else "rehearsing",
        lambda call: Rehearse(bare_case(testbed, call), testbed.seed),
        calls,
        lambda call: testbed.hint(bare_case(testbed, call)),
        tree,
    )
    return {call.key: reply.answer or reply.result for call, reply in replies}


def bare_case(testbed: Testbed, call: SeenCall) -> Case:
    """Make a case that only names a call, and says nothing of what it should do."""
    case = testbed.project.contracts.of(call.kernel).case(call.params)
    operator = replace(case.operator, reference=None, truth=None, comparer=None, mutates=[], destroys=[])
    case_id = call_id(operator.name, call.params)
    return replace(case, id=case_id, operator=operator, devices=[testbed.device], found_in=call.caller)


def cases_of(choice: Choice, rehearsal: Rehearsal, contract: Contract, name: str, device: Device) -> list[Case]:
    """Make a call's case under an operator's name, or to time it, one for each pass."""
    call = choice.call
    case = contract.case(call.params)
    operator = replace(case.operator, name=name)
    is_named = operator.reference not in (None, THE_TESTS_OWN)
    if not is_named:
        reference = None if rehearsal.no_reference_because else THE_TESTS_OWN
        # What an argument is to hold afterwards can be judged only in the tests that compare all of it.
        may_write = [*operator.mutates, *operator.destroys] if contract.is_declared else rehearsal.written
        if reference:
            results = rehearsal.compared
        elif contract.is_declared:
            results = operator.mutates
        else:
            results = rehearsal.written
        mutates = [argument for argument in may_write if argument in results]
        destroys = [argument for argument in may_write if argument not in results]
        operator = replace(operator, reference=reference, mutates=mutates, destroys=destroys)
        if not reference:
            operator = replace(operator, truth=None, comparer=None)
    case = replace(
        case,
        kind=choice.kind,
        operator=operator,
        devices=[device],
        tf32=case.tf32 or rehearsal.uses_tf32,
        found_in=call.caller,
    )
    if choice.kind == "correctness":
        return [replace(case, id=call_id(name, call.params), thresholds={})]
    modes: list[Mode] = ["forward", "backward"] if call.is_differentiated else ["forward"]
    return [replace(case, id=call_id(name, call.params, mode), mode=mode, mode_is_implied=True) for mode in modes]


def distinct(cases: Iterable[Case]) -> list[Case]:
    """Keep one case for each id, as two files may make the same call. One with a reference is preferred."""
    kept: dict[str, Case] = {}
    for case in cases:
        if case.id not in kept or case.has_reference > kept[case.id].has_reference:
            kept[case.id] = case
    return list(kept.values())

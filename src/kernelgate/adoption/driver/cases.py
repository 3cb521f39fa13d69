"""Turns selected calls into cases.

Each call is first rehearsed: it is repeated outside its test, which shows what it writes and whether the test has a
reference for it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ...manifest.contracts import Contract
from ...manifest.values import call_id
from ...records.adoption import REFERENCE_FROM_TEST, Rehearsal, SeenCall
from ...records.case import Case, Device, Kind, Mode, Operator, Params
from ...records.requests import Rehearse
from ...records.result import Result
from ...records.tree import Tree
from ...run.testbed import Testbed
from .call_selection import select_calls_to_check, select_calls_to_time

# A call whose rehearsal fails makes room for another, so calls are selected this many times.
_SELECTION_ROUNDS = 3
# By `SeenCall.key`: a call's rehearsal, or the result that says why it could not be rehearsed.
Rehearsals = dict[str, Rehearsal | Result]


@dataclass(frozen=True)
class SelectedCall:
    """A call that is to become a correctness case or a perf case."""

    call: SeenCall
    kind: Kind


def select_and_rehearse(
    testbed: Testbed, calls: Sequence[SeenCall], rehearse: Callable[[list[SeenCall]], Rehearsals]
) -> tuple[list[SelectedCall], Rehearsals]:
    """Choose which recorded operator calls become cases to check or time, and try each outside its test.

    `rehearse` repeats calls outside their tests, which shows what each writes and whether its test has a reference.
    Return the chosen calls, and those findings by call key. A call that cannot be repeated makes room for another, and
    comes last in the list.
    """
    groups = defaultdict(list)
    for call in calls:
        if not call.obstacle:
            groups[call.caller.file, call.caller.is_script, call.kernel].append(call)
    tested_kernels = {call.kernel for call in calls if not call.caller.is_script}

    rehearsals: Rehearsals = {}
    ever_selected: dict[tuple[str, Kind], SelectedCall] = {}
    selection: list[SelectedCall] = []
    for _ in range(_SELECTION_ROUNDS):
        selection = []
        for group in groups.values():
            selection += _select_in_group(testbed, _drop_unusable_calls(group, rehearsals), tested_kernels)
        ever_selected |= {(selected.call.key, selected.kind): selected for selected in selection}
        unrehearsed = {
            selected.call.key: selected.call for selected in selection if selected.call.key not in rehearsals
        }
        rehearsals |= rehearse(list(unrehearsed.values()))

    usable = [selected for selected in selection if isinstance(rehearsals[selected.call.key], Rehearsal)]
    failed = [selected for selected in ever_selected.values() if isinstance(rehearsals[selected.call.key], Result)]
    return usable + failed, rehearsals


def _select_in_group(
    testbed: Testbed, calls: Sequence[SeenCall], tested_kernels: Collection[str]
) -> Iterator[SelectedCall]:
    """Yield the calls to check and to time, among those that one file makes of one operator.

    `tested_kernels` are the import paths of the operators that some test calls. A script's calls are checked only for
    other operators, and only if the manifest lists the script itself, not its folder.
    """
    if not calls:
        return
    options, caller, kernel = testbed.options, calls[0].caller, calls[0].kernel
    checkable = [replace(call, params=_make_correctness_params(call)) for call in calls]
    to_check = select_calls_to_check(checkable, testbed.plan.lines)
    to_time = select_calls_to_time(calls)
    if options.case_ids:  # a case that is asked for may have been selected for a line that had changed at the time
        op = testbed.project.contracts.name_of(kernel)
        ids_without_mode = {case_id.rpartition("/")[0] for case_id in options.case_ids}
        to_check = _find_calls_by_id(op, (*to_check, *checkable), options.case_ids)
        to_time = _find_calls_by_id(op, (*to_time, *calls), ids_without_mode)

    # A script that the manifest names by itself also gives checks to an operator that no test calls.
    gives_checks = not caller.is_script or (caller.name in testbed.project.benchmarks and kernel not in tested_kernels)
    if "correctness" in options.kinds and gives_checks:
        yield from (SelectedCall(call, "correctness") for call in to_check)
    if options.selects_calls_to_time:
        yield from (SelectedCall(call, "perf") for call in to_time)


def _make_correctness_params(call: SeenCall) -> Params:
    """Return the parameters of a call's correctness case: its own, and `with_backward` if its test takes gradients.

    Outputs and gradients are often tested apart, on the same shapes. Each test has a reference for its own part at
    most, so the two calls must be two cases. A perf case needs no such parameter, since its mode names the pass.
    """
    if call.is_differentiated:
        return call.params | {"with_backward": True}
    return call.params


def _find_calls_by_id(op: str, calls: Iterable[SeenCall], case_ids: Collection[str]) -> list[SeenCall]:
    """Return, for each of these case ids, the first call that would get that id."""
    first_by_id: dict[str, SeenCall] = {}
    for call in calls:
        first_by_id.setdefault(call_id(op, call.params), call)
    return [call for case_id, call in first_by_id.items() if case_id in case_ids]


def _drop_unusable_calls(calls: Sequence[SeenCall], rehearsals: Rehearsals) -> list[SeenCall]:
    """Return the recorded calls that are still worth making into cases, given how repeating them went.

    `rehearsals` holds what repeating each call outside its test showed. A call that failed there is dropped. So is one
    whose test has no reference, if another test makes the same call and may have one.
    """
    calls = [call for call in calls if not isinstance(rehearsals.get(call.key), Result)]
    without_reference = {call.key for call in calls if explain_missing_reference(call, rehearsals)}
    params = {call.key: repr(_make_correctness_params(call)) for call in calls}
    may_have_reference = {params[call.key] for call in calls if call.key not in without_reference}
    return [call for call in calls if call.key not in without_reference or params[call.key] not in may_have_reference]


def explain_missing_reference(call: SeenCall, rehearsals: Mapping[str, Rehearsal | Result]) -> str:
    """Return why no reference computation was found in a call's test, or "" if one was found or none was looked for.

    `rehearsals` holds, by call key, what repeating each call outside its test showed.
    """
    rehearsal = rehearsals.get(call.key)
    return rehearsal.no_reference_because if isinstance(rehearsal, Rehearsal) else ""


def rehearse_calls(testbed: Testbed, calls: Sequence[SeenCall], tree: Tree | None = None) -> Rehearsals:
    """Repeat recorded operator calls outside their tests, and return what each showed, or its failure, by call key.

    That is which arguments the call writes, and whether its test has a usable reference computation. `tree` is another
    checkout to run in, instead of the work tree.
    """
    replies = testbed.send_requests(
        "rehearsing the base" if tree else "rehearsing",
        lambda call: Rehearse(make_bare_case(testbed, call), testbed.seed),
        calls,
        lambda call: testbed.hint(make_bare_case(testbed, call)),
        tree,
    )
    return {call.key: reply.answer or reply.result for call, reply in replies}


def make_bare_case(testbed: Testbed, call: SeenCall) -> Case:
    """Build a case that identifies a call, but has no reference and allows no writes to its arguments."""
    case = testbed.project.contracts.of(call.kernel).case(call.params)
    operator = replace(case.operator, reference=None, truth=None, comparer=None, mutates=[], destroys=[])
    case_id = call_id(operator.name, call.params)
    return replace(case, id=case_id, operator=operator, devices=[testbed.device], found_in=call.caller)


def make_cases(selected: SelectedCall, rehearsal: Rehearsal, contract: Contract, op: str, device: Device) -> list[Case]:
    """Turn a recorded operator call into one correctness case, or into a timing case for each pass that it runs.

    `selected` holds the call and says which kind is wanted. `rehearsal` is what repeating it outside its test showed,
    `contract` holds the manifest's settings for the operator, and `op` is the operator's name in the cases.
    """
    call = selected.call
    case = contract.case(call.params)
    operator = replace(case.operator, name=op)
    if operator.reference in (None, REFERENCE_FROM_TEST):
        operator = _use_reference_of_test(operator, rehearsal, has_entry=contract.is_declared)
    case = replace(
        case,
        kind=selected.kind,
        operator=operator,
        devices=[device],
        tf32=case.tf32 or rehearsal.uses_tf32,
        found_in=call.caller,
    )
    if selected.kind == "correctness":
        return [replace(case, id=call_id(op, call.params), thresholds={})]
    modes: list[Mode] = ["forward", "backward"] if call.is_differentiated else ["forward"]
    return [replace(case, id=call_id(op, call.params, mode), mode=mode, mode_is_implied=True) for mode in modes]


def _use_reference_of_test(operator: Operator, rehearsal: Rehearsal, has_entry: bool) -> Operator:
    """Return a copy of an operator that uses its test's reference computation, or none if the test has no usable one.

    `rehearsal` is what repeating the call outside its test showed. The arguments that the operator may write are split
    into `mutates`, whose new values are checked, and `destroys`, whose values are not. If the manifest `has_entry` for
    the operator, it may write only the arguments listed there.
    """
    writable = [*operator.mutates, *operator.destroys] if has_entry else rehearsal.written
    if rehearsal.no_reference_because:
        judged = operator.mutates if has_entry else rehearsal.written
        operator = replace(operator, reference=None, truth=None, comparer=None)
    else:
        # What an argument is to hold afterwards can be judged only in the tests that compare all of it.
        judged = rehearsal.compared
        operator = replace(operator, reference=REFERENCE_FROM_TEST)
    return replace(
        operator,
        mutates=[argument for argument in writable if argument in judged],
        destroys=[argument for argument in writable if argument not in judged],
    )


def deduplicate(cases: Iterable[Case]) -> list[Case]:
    """Keep one case for each id, as two files may make the same call. One with a reference is preferred."""
    kept: dict[str, Case] = {}
    for case in cases:
        if case.id not in kept or (case.has_reference and not kept[case.id].has_reference):
            kept[case.id] = case
    return list(kept.values())

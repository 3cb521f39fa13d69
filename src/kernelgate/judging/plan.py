"""Works out what a command must show, and which of that its results leave open.

A *unit* is what is selected and judged as a whole: an operator, or one file of the project's tests.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from textwrap import indent

from ..records.case import OWN_TESTS, Case
from ..records.plan import ChangedLine, Plan
from ..records.result import Gap, Reason, Result
from ..report.advice import format_accept_entry, format_unguarded_entry
from ..report.formatting import format_count
from .commands import get_command_rules

_MAX_LINES_SHOWN = 12
# A case with one of these counts as skipped, although it was run and set beside what is known of it.
_JUDGED_SKIPS = (Reason.FAILS_AT_BASE, Reason.KNOWN_FAILURE, Reason.OPERATOR_FAILED)
_LINE_GAPS = {
    Reason.KERNEL_NOT_RUN: "of kernels in {files} ran in no case that judged values",
    Reason.UNGUARDED: "of kernels in {files} went unjudged, as [[unguarded]] allows",
    Reason.ACCEPTED: "of kernels in {files} went unjudged, which the change accepts",
    Reason.FILTERED: "of kernels in {files} ran in none of the selected cases",
    Reason.WRAPPER_NOT_RUN: "of wrappers in {files} ran in no case",
}


class Duty(Enum):
    """What a gate must do with a case."""

    # The change cannot affect the case.
    NOTHING = auto()
    # The operator runs only on another kind of device, so it must import, at least.
    IMPORT = auto()
    CHECK = auto()
    COMPARE = auto()


@dataclass(frozen=True)
class PlannedCase:
    """One case of a gate, and what must be shown of it."""

    case: Case
    duty: Duty
    # The base's version of the case, if it has one.
    at_base: Case | None = None
    # For a new case of an old operator: the same arguments, given to the base's version of the operator.
    backported: Case | None = None

    @property
    def for_base(self) -> Case | None:
        """The version of this case to run on the merge base, or None if there is none.

        It is the base's own, or for a new case, the same parameters given to the base's version of the operator.
        """
        return self.at_base or self.backported


def unit_of(case: Case | Result) -> str:
    """Return the name by which a gate selects a case: its operator's name, or for a test file, the case's id."""
    op = case.op if isinstance(case, Result) else case.operator.name
    return case.id if op == OWN_TESTS else op


def assign_duties(
    cases: Sequence[Case],
    elsewhere: Sequence[Case],
    affected: Collection[str],
    at_base: Mapping[str, Case],
    backported: Mapping[str, Case],
) -> list[PlannedCase]:
    """Return a gate's cases, each with the decision whether it is checked, timed, only imported or left alone.

    `elsewhere` holds the cases that run only on another device, and `affected` the operators and test files that the
    change can affect. By id, `at_base` gives the base's own cases, and `backported` new cases rewritten for the base.
    """
    planned = []
    for case in cases:
        if unit_of(case) not in affected:
            duty = Duty.NOTHING
        elif case.kind == "correctness":
            duty = Duty.CHECK
        else:
            duty = Duty.COMPARE
        planned.append(PlannedCase(case, duty, at_base.get(case.id), backported.get(case.id)))

    units_here = {unit_of(case) for case in cases}
    absent = {unit_of(case): case for case in reversed(elsewhere) if unit_of(case) not in units_here}
    for unit, case in absent.items():
        if unit in affected:
            planned.append(PlannedCase(case, Duty.IMPORT, at_base.get(case.id)))
        elif not cases:  # so that the run says why it is empty
            planned.append(PlannedCase(case, Duty.NOTHING))
    return planned


def merge_plans(plans: Sequence[Plan]) -> Plan:
    """Merge the plans of a run's shards into the plan of the whole run."""
    merged = Plan(plans[0].command, plans[0].is_partial, plans[0].requires_baseline)
    for plan in plans:
        for hardware, ids in plan.cases.items():
            merged.cases.setdefault(hardware, set()).update(ids)
        merged.values |= plan.values
        merged.speeds |= plan.speeds
        merged.adopted |= plan.adopted
        merged.lines = list(dict.fromkeys([*merged.lines, *plan.lines]))
        for path, ops in plan.native_sources.items():
            merged.native_sources[path] = sorted({*merged.native_sources.get(path, []), *ops})
    return merged


def was_run(result: Result) -> bool:
    """Return whether a case was judged or at least tried, as opposed to left out."""
    return result.verdict not in ("skipped", "missing") or result.reason in _JUDGED_SKIPS


def find_missing_results(plan: Plan, results: Sequence[Result]) -> Iterator[Gap]:
    """Yield one report entry that counts the planned cases without a result, if there are any."""
    given = {(result.hardware, result.id) for result in results}
    missing = []
    for hardware, ids in plan.cases.items():
        missing += [case_id for case_id in ids if (hardware, case_id) not in given]
    if missing:
        yield Gap(f"{format_count(len(missing), 'case')} got no result, such as {min(missing)}", Reason.NO_RESULT)


def find_unmet_obligations(plan: Plan, results: Sequence[Result]) -> Iterator[Gap]:
    """Yield report entries for what the run's plan required to be tested and no result covers.

    That is operators whose values or speed went unchecked, changed lines that no case ran, and changed C++ or CUDA
    sources that no checked operator loads.
    """
    value_results = [result for result in results if _has_judged_values(result)]
    judged_units = {unit_of(result) for result in value_results}
    # Outside a gate, a skip that the project asked for passes. A skip for a limit of the interpreter does not.
    interpreted = {unit_of(result) for result in results if result.reason == Reason.NEEDS_GPU}
    interpreted -= {unit_of(result) for result in results if was_run(result)} | plan.adopted
    unjudged = (plan.values | interpreted) - judged_units
    if unjudged:
        yield _gap_for_unjudged_units("no case judged the values of", unjudged, plan)
    timed_units = {unit_of(result) for result in results if result.kind == "perf" and was_run(result)}
    untimed = plan.speeds - unjudged - timed_units
    if untimed:
        yield _gap_for_unjudged_units("no case judged the speed of", untimed, plan)
    yield from _gaps_for_lines_not_run(plan, value_results)
    for path, ops in plan.native_sources.items():
        if judged_units.isdisjoint(ops):
            what = f"{path} changed, and no operator that loads compiled code of the project's was judged"
            yield Gap(what, Reason.KERNEL_NOT_RUN, _advise_on_unguarded_file(path, plan))


def _has_judged_values(result: Result) -> bool:
    """Return whether a result comes from a case that ran and had its output values checked."""
    if result.reason in (Reason.EMPTY, Reason.NO_REFERENCE, Reason.OPERATOR_FAILED, Reason.WEAKENED):
        return False
    return was_run(result)


def _gap_for_unjudged_units(prefix: str, units: Collection[str], plan: Plan) -> Gap:
    """Build the report entry that names the operators or test files (`units`) that no case judged, with advice.

    `prefix` begins its sentence, as in "no case judged the speed of".
    """
    names = sorted(unit.removeprefix(f"{OWN_TESTS}/") for unit in units)
    advice = ["Each operator's row says why. Add a case with a reference that runs on this device, or"]
    if get_command_rules(plan.command).judges_a_change:
        op = OWN_TESTS if min(units).startswith(f"{OWN_TESTS}/") else min(units)
        advice += [
            "- accept it for this change, with this in the manifest:",
            indent(format_accept_entry(op=op, weakens=["cases"]), "    "),
            "- leave it to another job, on a device that can run it: pass --partial to this one",
        ]
    else:
        advice += ['- say that its cases need a GPU, with devices = ["cuda"]']
    return Gap(f"{prefix} {', '.join(names)} on this device", Reason.NOT_JUDGED, "\n".join(advice))


def _gaps_for_lines_not_run(plan: Plan, value_results: Sequence[Result]) -> Iterator[Gap]:
    """Yield report entries that list the changed lines which the plan wanted run, and which no case ran.

    Only `value_results`, the results of cases whose outputs were checked, count as running a line. There is one entry
    for each category of line, such as kernel code, host code, or code that the manifest excuses.
    """
    reached: set[tuple[str, int]] = set()
    for result in value_results:
        for path, numbers in result.reached.items():
            reached.update((path, number) for number in numbers)
    by_cause: defaultdict[Reason, list[ChangedLine]] = defaultdict(list)
    for line in plan.lines:
        if (line.path, line.first) not in reached:
            by_cause[line.cause].append(line)
    for cause, lines in by_cause.items():
        paths = sorted({line.path for line in lines})
        files = paths[0] if len(paths) == 1 else f"{len(paths)} files"
        detail = format_changed_lines(lines)
        if cause == Reason.KERNEL_NOT_RUN:
            detail.append(_advise_on_unguarded_file(paths[0], plan))
        what = f"{format_count(len(lines), 'changed line')} {_LINE_GAPS[cause].format(files=files)}"
        yield Gap(what, cause, "\n".join(detail))


def format_changed_lines(lines: Sequence[ChangedLine]) -> list[str]:
    """Format changed lines as `path:number: text`, and cut a long list short."""
    shown = [f"{line.path}:{line.first}: {line.text}" for line in lines[:_MAX_LINES_SHOWN]]
    if len(lines) > _MAX_LINES_SHOWN:
        paths = sorted({line.path for line in lines})
        shown.append(f"… and {len(lines) - _MAX_LINES_SHOWN} more, in {', '.join(paths)}")
    return shown


def _advise_on_unguarded_file(path: str, plan: Plan) -> str:
    """Return the text that lists a user's options when no case runs the changed kernels of a file."""
    advice = [
        "Add a case or an adopted test that runs this code (`kernelgate explore --write` looks for a case), or",
        "- if no case here can ever run it, list the file in the manifest:",
        indent(format_unguarded_entry(path), "    "),
    ]
    if get_command_rules(plan.command).judges_a_change:
        advice += [
            "- accept it, as the change that lists a file must too:",
            indent(format_accept_entry(paths=[path]), "    "),
            "- leave it to another job, on a device that can run it: pass --partial to this one",
        ]
    return "\n".join(advice)

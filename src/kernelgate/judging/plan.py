"""Works out what a command owes, and which of that its results leave open."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..records.case import OWN_TESTS, Case
from ..records.plan import ChangedLine, Plan
from ..records.result import Gap, Reason, Result
from ..report.wording import counted

_MOST_LINES_SHOWN = 12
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
    # The change cannot affect the case.
    NOTHING = auto()
    # The operator runs only on another kind of device, so it must import, at least.
    IMPORT = auto()
    CHECK = auto()
    COMPARE = auto()


@dataclass(frozen=True)
class Owed:
    """One case of a gate, and what must be shown of it."""

    case: Case
    duty: Duty
    # The base's version of the case, if it has one.
    at_base: Case | None = None
    # Of a new case of an old operator: the same arguments, for the base's version of the operator.
    backported: Case | None = None

    @property
    def for_base(self) -> Case | None:
        """The case that shows what the base's kernel does with these arguments."""
        return self.at_base or self.backported


def unit_of(case: Case | Result) -> str:
    """Name what is selected and judged as a whole: a case's operator, or its file of tests."""
    op = case.op if isinstance(case, Result) else case.operator.name
    return case.id if op == OWN_TESTS else op


def assign_duties(
    cases: Sequence[Case],
    elsewhere: Sequence[Case],
    affected: Collection[str],
    at_base: Mapping[str, Case],
    backported: Mapping[str, Case],
) -> list[Owed]:
    """Give each case of a gate its duty. Those of `elsewhere` run only on another device. `affected` names units."""
    owed = []
    for case in cases:
        if unit_of(case) not in affected:
            duty = Duty.NOTHING
        elif case.kind == "correctness":
            duty = Duty.CHECK
        else:
            duty = Duty.COMPARE
        owed.append(Owed(case, duty, at_base.get(case.id), backported.get(case.id)))

    units_here = {unit_of(case) for case in cases}
    absent = {unit_of(case): case for case in reversed(elsewhere) if unit_of(case) not in units_here}
    for unit, case in absent.items():
        if unit in affected:
            owed.append(Owed(case, Duty.IMPORT, at_base.get(case.id)))
        elif not cases:  # so that the run says why it is empty
            owed.append(Owed(case, Duty.NOTHING))
    return owed


def joined(plans: Sequence[Plan]) -> Plan:
    """Give what the shares of one run owe together."""
    whole = Plan(plans[0].command, plans[0].is_partial, plans[0].requires_baseline)
    for plan in plans:
        for hardware, ids in plan.cases.items():
            whole.cases.setdefault(hardware, set()).update(ids)
        whole.values |= plan.values
        whole.speeds |= plan.speeds
        whole.adopted |= plan.adopted
        whole.lines = list(dict.fromkeys([*whole.lines, *plan.lines]))
        for path, ops in plan.native_sources.items():
            whole.native_sources[path] = sorted({*whole.native_sources.get(path, []), *ops})
    return whole


def was_run(result: Result) -> bool:
    """Whether a case was judged or at least tried, as opposed to left out."""
    return result.verdict not in ("skipped", "missing") or result.reason in _JUDGED_SKIPS


def missing_results(plan: Plan, results: Sequence[Result]) -> Iterator[Gap]:
    given = {(result.hardware, result.id) for result in results}
    missing = sorted(case for hardware, ids in plan.cases.items() for case in ids if (hardware, case) not in given)
    if missing:
        yield Gap(f"{counted(len(missing), 'case')} got no result, such as {missing[0]}", Reason.NO_RESULT)


def left_open(plan: Plan, results: Sequence[Result]) -> Iterator[Gap]:
    """Yield what is owed of a whole run, and none of its results has shown."""
    judging = [result for result in results if _judges_values(result)]
    judged_units = {unit_of(result) for result in judging}
    # A skip that the project asked for passes outside a gate. One for a limit of the interpreter's is not its wish.
    interpreted = {unit_of(result) for result in results if result.reason == Reason.NEEDS_GPU}
    interpreted -= {unit_of(result) for result in results if was_run(result)} | plan.adopted
    unjudged = (plan.values | interpreted) - judged_units
    if unjudged:
        yield _not_judged("no case judged the values of", unjudged, plan)
    untimed = (
        plan.speeds - unjudged - {unit_of(result) for result in results if result.kind == "perf" and was_run(result)}
    )
    if untimed:
        yield _not_judged("no case judged the speed of", untimed, plan)
    yield from _lines_not_run(plan, judging)
    for path, ops in plan.native_sources.items():
        if judged_units.isdisjoint(ops):
            what = f"{path} changed, and no operator that loads compiled code of the project's was judged"
            yield Gap(what, Reason.KERNEL_NOT_RUN, _ways_to_guard(path, plan))


def _judges_values(result: Result) -> bool:
    if result.reason in (Reason.EMPTY, Reason.NO_REFERENCE, Reason.OPERATOR_FAILED, Reason.WEAKENED):
        return False
    return was_run(result)


def _not_judged(words: str, units: Collection[str], plan: Plan) -> Gap:
    names = sorted(unit.removeprefix(f"{OWN_TESTS}/") for unit in units)
    ways = ["Each operator's row says why. Add a case with a reference that runs on this device, or"]
    if plan.command == "gate":
        op = OWN_TESTS if min(units).startswith(f"{OWN_TESTS}/") else min(units)
        ways += [
            f'- accept it for this change: [[accept]] with op = "{op}", weakens = ["cases"] and a reason',
            "- leave it to another job, on a device that can run it: pass --partial to this one",
        ]
    else:
        ways += ['- say that its cases need a GPU, with devices = ["cuda"]']
    return Gap(f"{words} {', '.join(names)} on this device", Reason.NOT_JUDGED, "\n".join(ways))


def _lines_not_run(plan: Plan, judging: Sequence[Result]) -> Iterator[Gap]:
    reached = {(path, line) for result in judging for path, lines in result.reached.items() for line in lines}
    by_cause: defaultdict[Reason, list[ChangedLine]] = defaultdict(list)
    for line in plan.lines:
        if (line.path, line.first) not in reached:
            by_cause[line.cause].append(line)
    for cause, lines in by_cause.items():
        paths = sorted({line.path for line in lines})
        files = paths[0] if len(paths) == 1 else f"{len(paths)} files"
        detail = lines_in_words(lines)
        if cause == Reason.KERNEL_NOT_RUN:
            detail.append(_ways_to_guard(paths[0], plan))
        what = f"{counted(len(lines), 'changed line')} {_LINE_GAPS[cause].format(files=files)}"
        yield Gap(what, cause, "\n".join(detail))


def lines_in_words(lines: Sequence[ChangedLine]) -> list[str]:
    shown = [f"{line.path}:{line.first}: {line.text}" for line in lines[:_MOST_LINES_SHOWN]]
    if len(lines) > _MOST_LINES_SHOWN:
        paths = sorted({line.path for line in lines})
        shown.append(f"… and {len(lines) - _MOST_LINES_SHOWN} more, in {', '.join(paths)}")
    return shown


def _ways_to_guard(path: str, plan: Plan) -> str:
    ways = [
        "Add a case or an adopted test that runs this code (`kernelgate explore --write` looks for a case), or",
        f'- if no case here can ever run it, list the file: [[unguarded]] with paths = ["{path}"] and a reason',
    ]
    if plan.command == "gate":
        ways += [
            f'- accept it, as the change that lists a file must too: [[accept]] with paths = ["{path}"] and a reason',
            "- leave it to another job, on a device that can run it: pass --partial to this one",
        ]
    return "\n".join(ways)

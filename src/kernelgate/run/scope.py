"""Works out which of the manifest's cases a run leaves out, and which failures the manifest lets pass."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ..manifest.project import Project
from ..manifest.selection import on_device
from ..records.case import Case, Device
from ..records.result import Gap, Reason
from ..records.run import LeftOut, Scope
from ..report.formatting import format_count
from .options import Options

_MAX_FLAGS_SHOWN = 4


def describe_scope(
    options: Options, project: Project, selected: Sequence[Case], device: Device, is_cut_short: bool
) -> Scope:
    """Return a record, for the report, of how far a run falls short of checking the whole manifest in full.

    It has the flags that filter the run, counts of the cases left out, and the ways in which the manifest relaxes the
    checks of the `selected` cases on `device`. `is_cut_short` says that the run ended early.
    """
    if not options.reports_scope:
        return Scope()
    chosen = on_device(selected, device)
    return Scope(
        _list_filter_flags(options, chosen),
        _count_left_out_cases(options, project, chosen, device),
        _summarize_allowances(chosen, device),
        options.nightly,
        project.manifest_name,
        is_cut_short,
        _list_destroyed_arguments(chosen),
    )


def find_scope_gaps(scope: Scope) -> list[Gap]:
    """Return a list with one notice for the report that the run is partial, or an empty list if no flag filtered it.

    `scope` records the flags that narrowed the run's cases or checks, and how many cases they left out.
    """
    if not scope.flags:
        return []
    what = f"a partial run, with {' '.join(scope.flags[:_MAX_FLAGS_SHOWN])}"
    if len(scope.flags) > _MAX_FLAGS_SHOWN:
        what += " …"
    count = sum(counts.get(LeftOut.BY_THE_FILTER, 0) for counts in scope.left_out.values())
    if count:
        what += f", which leaves out {format_count(count, 'case')}"
    return [Gap(what, Reason.FILTERED)]


def _list_filter_flags(options: Options, chosen: Sequence[Case]) -> list[str]:
    """Return each flag that narrows the run's cases, or the checks of those `chosen`, as it would be typed."""
    values_by_flag = {
        "--op": options.ops,
        "--case": options.case_ids,
        "-k": [options.keyword] if options.keyword else [],
        "--set": options.settings,
        "--check": options.checks or (),
    }
    flags = []
    for flag, values in values_by_flag.items():
        flags += [shlex.join([flag, value]) for value in values]
    if options.targets.is_off and any(case.operator.targets for case in chosen):
        flags.append("--target none")
    if options.last_failed:
        flags.append("--lf")
    return flags


def _count_left_out_cases(
    options: Options, project: Project, chosen: Sequence[Case], device: Device
) -> dict[str, dict[str, int]]:
    """Count the manifest's cases that are not `chosen`, by operator and then by the reason."""
    declared = [case for case in project.cases if case.kind in options.kinds]
    chosen_ids = {case.id for case in chosen}
    ids_on_device = {case.id for case in on_device(declared, device)}
    ids_in_tier = {
        case.id for case in declared if device in case.devices and (options.nightly or case.tier != "nightly")
    }
    left_out = {case.id: case for case in declared if case.id not in chosen_ids}
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case in left_out.values():
        if case.id in ids_in_tier:
            why = LeftOut.BY_THE_FILTER
        elif case.id in ids_on_device:
            why = LeftOut.AS_NIGHTLY
        else:
            why = LeftOut.FOR_ANOTHER_DEVICE
        counts[case.operator.name][why.value] += 1
    return {op: dict(by_reason) for op, by_reason in counts.items()}


def _list_destroyed_arguments(cases: Sequence[Case]) -> dict[str, list[str]]:
    """Return, by operator of `cases`, the names of the arguments that the manifest's `destroys` lets it overwrite."""
    arguments: defaultdict[str, set[str]] = defaultdict(set)
    for case in cases:
        arguments[case.operator.name].update(case.operator.destroys)
    return {op: sorted(names) for op, names in arguments.items() if names}


def _summarize_allowances(cases: Sequence[Case], device: Device) -> dict[str, list[str]]:
    """Return, by operator, a line of text for each way in which the manifest relaxes the checks of `cases` on `device`.

    Examples are a waived check and a loosened tolerance. Each line says to how many cases it applies.
    """
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        counts[case.operator.name].update(set(_describe_allowances(case, device)))
    lines = {}
    for op, allowances in counts.items():
        if allowances:
            lines[op] = [f"{text} ({format_count(count, 'case')})" for text, count in sorted(allowances.items())]
    return lines


def _describe_allowances(case: Case, device: Device) -> Iterator[str]:
    """Yield a phrase for each waiver, expected failure, loosened limit or custom comparer of a case on `device`."""
    if case.kind == "correctness":
        for waiver in case.waive:
            if device in waiver.devices:
                yield f"{waiver.check} is waived: {waiver.reason}"
    for xfail in case.xfail:
        if device in xfail.devices:
            yield f"{xfail.check or 'any check'} is expected to fail: {xfail.reason}"
    for loosening in case.loosen:
        if device in loosening.devices:
            yield f"limits are loosened {loosening.factor:g}×: {loosening.reason}"
    if case.tf32:
        yield "limits allow TF32"
    if case.operator.comparer:
        yield f"values are judged by {case.operator.comparer}"

"""Works out what a run leaves out of the manifest, and what the manifest lets pass."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ..manifest.project import Project
from ..manifest.selection import on_device
from ..records.case import Case, Device
from ..records.result import Gap, Reason
from ..records.run import Scope
from ..report.wording import counted
from .options import Options

_BY_THE_FLAGS = "by the filter"
_MOST_FLAGS_SHOWN = 4


def scope_of(options: Options, project: Project, selected: Sequence[Case], device: Device, is_cut_short: bool) -> Scope:
    if options.command == "bisect":  # it speaks of one case, and never of the manifest
        return Scope()
    wanted = [case for case in project.cases if case.kind in options.kinds]
    chosen, here = on_device(selected, device), {case.id for case in on_device(wanted, device)}
    in_the_tier = {case.id for case in wanted if device in case.devices and (options.nightly or case.tier != "nightly")}
    chosen_ids = {case.id for case in chosen}
    by_operator: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case in {case.id: case for case in wanted if case.id not in chosen_ids}.values():
        why = _BY_THE_FLAGS if case.id in in_the_tier else "as nightly" if case.id in here else "for another device"
        by_operator[case.operator.name][why] += 1
    allowances: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case in chosen:
        allowances[case.operator.name].update(set(_allowances(case, device)))
    return Scope(
        _flags(options),
        {op: dict(counts) for op, counts in by_operator.items()},
        {
            op: [f"{it} ({counted(n, 'case')})" for it, n in sorted(own.items())]
            for op, own in allowances.items()
            if own
        },
        options.nightly,
        project.manifest_name,
        is_cut_short,
    )


def gaps_of(scope: Scope) -> list[Gap]:
    """Say what keeps a run from speaking for the whole manifest."""
    if not scope.flags:
        return []
    what = f"a partial run, with {' '.join(scope.flags[:_MOST_FLAGS_SHOWN])}"
    if len(scope.flags) > _MOST_FLAGS_SHOWN:
        what += " …"
    if count := sum(counts.get(_BY_THE_FLAGS, 0) for counts in scope.left_out.values()):
        what += f", which leaves out {counted(count, 'case')}"
    return [Gap(what, Reason.FILTERED)]


def _flags(options: Options) -> list[str]:
    flags = {
        "--op": options.ops,
        "--case": options.case_ids,
        "-k": [options.keyword] * bool(options.keyword),
        "--set": options.settings,
        "--check": options.checks or (),
    }
    words = [shlex.join([flag, value]) for flag, values in flags.items() for value in values]
    return words + ["--lf"] * options.last_failed


def _allowances(case: Case, device: Device) -> Iterator[str]:
    if case.kind == "correctness":
        yield from (f"{it.check} is waived: {it.reason}" for it in case.waive if device in it.devices)
    for it in (it for it in case.xfail if device in it.devices):
        yield f"{it.check or 'any check'} is expected to fail: {it.reason}"
    yield from (f"limits are loosened {it.factor:g}×: {it.reason}" for it in case.loosen if device in it.devices)
    yield from ["limits allow TF32"] * case.tf32
    yield from [f"values are judged by {case.operator.comparer}"] * bool(case.operator.comparer)

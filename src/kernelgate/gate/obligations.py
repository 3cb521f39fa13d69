"""Adds to a run's plan what a gate must show: that cases and operators were judged, and that changed lines ran."""

from collections import defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from ..judging.plan import unit_of
from ..records.plan import ChangedLine
from ..records.result import Reason
from ..run.changed_lines import find_changed_lines
from ..run.options import Options
from .context import GateContext
from .files import Role


@dataclass(frozen=True)
class _Exemptions:
    """The reasons for which the changed kernels of some files need not run."""

    # The files that the base lists under `[[unguarded]]`, and those that a new `[[accept]]` entry covers.
    unguarded: set[str]
    accepted: set[str]
    # The files whose functions the selected operators use.
    used: set[str]
    options: Options

    def cause_if_not_run(self, path: str) -> Reason | None:
        """Return the reason code to report if no case runs the changed kernels in a file.

        It says that the manifest or the command line excuses the file, or else that the kernels should have run. It is
        None for a file outside the project that no operator uses.
        """
        if path.startswith("..") and path not in self.used:
            return None
        if path in self.unguarded:
            return Reason.UNGUARDED
        if path in self.accepted:
            return Reason.ACCEPTED
        if not self.options.takes_whole_operators or (self.options.ops and path not in self.used):
            return Reason.FILTERED
        return Reason.KERNEL_NOT_RUN


def add_obligations(context: GateContext) -> None:
    """Write into the run's plan the cases, operators, changed lines and native sources that this gate must judge."""
    testbed, run_plan = context.testbed, context.testbed.plan
    testbed.owed.update(
        planned.case.id for planned in context.plan if planned.case.id not in testbed.ids_of_other_shards
    )
    _add_affected_units(context)
    exemptions = _find_exemptions(context)
    run_plan.lines = list(dict.fromkeys([*run_plan.lines, *_list_changed_lines(context, exemptions)]))
    for path in context.base.paths_with_role(Role.NATIVE_SOURCE):
        if (context.base.work_tree / path).is_file() and exemptions.cause_if_not_run(path) == Reason.KERNEL_NOT_RUN:
            ops = context.survey.operators_built_from(path)
            run_plan.native_sources[path] = [*run_plan.native_sources.get(path, []), *ops]


def _add_affected_units(context: GateContext) -> None:
    """Record in the run's plan the affected operators and test files whose outputs must be checked for it to pass.

    Those of them that have perf cases are recorded as needing to be timed too.
    """
    testbed, run_plan = context.testbed, context.testbed.plan
    for case in (*testbed.cases, *testbed.cases_elsewhere):
        # Adopted tests that run here are taken as they come. What they must show is required line by line.
        is_declared = not case.found_in and not (case.is_adopted_file and testbed.device in case.devices)
        is_accepted = context.rules.acceptance_reason(case.operator.name, "cases")
        if is_declared and unit_of(case) in context.affected and not is_accepted:
            run_plan.values.add(unit_of(case))
    elsewhere = [case for case in testbed.cases_elsewhere if case.tier != "nightly"]
    timed = {unit_of(case) for case in (*testbed.cases, *elsewhere) if case.kind == "perf"}
    run_plan.speeds |= timed & run_plan.values


def _find_exemptions(context: GateContext) -> _Exemptions:
    """Collect the changed files that the manifest or the command line excuses from having their kernels run."""
    base = context.base
    # A change cannot excuse itself by listing a file, unless it brings the first manifest.
    unguarded = base.head.files_matching((base.project or base.head).unguarded, base.files)
    accepted = base.head.files_matching(base.new_acceptances, base.files)
    used: set[str] = set()
    for op, footprint in context.survey.footprints.items():
        used.update(footprint.kernel.functions)
        if context.rules.acceptance_reason(op, "cases"):
            accepted.update(footprint.kernel.functions)
    return _Exemptions(unguarded, accepted, used, context.testbed.options)


def _list_changed_lines(context: GateContext, exemptions: _Exemptions) -> list[ChangedLine]:
    """List the changed lines that cases should run: those of kernels, and of affected operators' host code.

    Each comes with the reason to report if no case runs it. `exemptions` says which files are excused from that.
    """
    base = context.base
    wrappers: defaultdict[str, set[int]] = defaultdict(set)
    for op, footprint in context.survey.footprints.items():
        if op in context.affected:
            for path, first_lines in footprint.kernel.functions.items():
                wrappers[path] |= first_lines
    lines = []
    for line in find_changed_lines(base.root, base.work_tree, base.files, wrappers):
        if line.cause == Reason.WRAPPER_NOT_RUN:
            lines.append(line)
        elif cause := exemptions.cause_if_not_run(line.path):
            lines.append(replace(line, cause=cause))
    return lines

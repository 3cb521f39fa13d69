"""Writes into a gate's plan what only its cases together can show: judged operators, and changed lines that ran."""

from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from ..judging.plan import unit_of
from ..records.plan import ChangedLine
from ..records.result import Reason
from ..run.changed_lines import changed_lines
from .context import Context
from .files import Role


def note_obligations(context: Context, affected: Collection[str]) -> None:
    testbed, plan = context.testbed, context.testbed.plan
    elsewhere = [case for case in testbed.cases_elsewhere if case.kind == "correctness" or case.tier != "nightly"]
    for case in (*testbed.cases, *testbed.cases_elsewhere):
        # Adopted tests that run here are taken as they come. What they must show is owed line by line.
        is_declared = not case.found_in and not (case.is_adopted_file and testbed.device in case.devices)
        if is_declared and unit_of(case) in affected and not context.rules.accepts(case.operator.name, "cases"):
            plan.values.add(unit_of(case))
    timed = {unit_of(case) for case in (*testbed.cases, *elsewhere) if case.kind == "perf"}
    plan.speeds |= timed & plan.values

    causes = _Causes(context)
    plan.lines = list(dict.fromkeys([*plan.lines, *_lines(context, affected, causes)]))
    for path in context.base.having(Role.NATIVE_SOURCE):
        if (context.base.work_tree / path).is_file() and causes.of(path) == Reason.KERNEL_NOT_RUN:
            plan.native_sources[path] = [*plan.native_sources.get(path, []), *context.survey.operators_loading(path)]


class _Causes:
    """Says why it would be that no case runs the changed kernels of a file."""

    def __init__(self, context: Context) -> None:
        base, self._options = context.base, context.testbed.options
        # A change cannot excuse itself by listing a file, unless it brings the first manifest.
        self._unguarded = base.head.files_matching((base.project or base.head).unguarded, base.files)
        self._accepted = base.head.files_matching(base.new_acceptances, base.files)
        self._used: set[str] = set()
        for op, footprint in context.survey.footprints.items():
            self._used.update(footprint.kernel.functions)
            if context.rules.accepts(op, "cases"):
                self._accepted.update(footprint.kernel.functions)

    def of(self, path: str) -> Reason | None:
        """None: the file is another project's, in the same repository."""
        if path.startswith("..") and path not in self._used:
            return None
        if path in self._unguarded:
            return Reason.UNGUARDED
        if path in self._accepted:
            return Reason.ACCEPTED
        if not self._options.takes_whole_operators or (self._options.ops and path not in self._used):
            return Reason.FILTERED
        return Reason.KERNEL_NOT_RUN


def _lines(context: Context, affected: Collection[str], causes: _Causes) -> list[ChangedLine]:
    base = context.base
    wrappers: defaultdict[str, set[int]] = defaultdict(set)
    for op, footprint in context.survey.footprints.items():
        if op in affected:
            for path, first_lines in footprint.kernel.functions.items():
                wrappers[path] |= first_lines
    lines = []
    for line in changed_lines(base.root, base.work_tree, base.files, wrappers):
        if line.cause == Reason.WRAPPER_NOT_RUN:
            lines.append(line)
        elif cause := causes.of(line.path):
            lines.append(replace(line, cause=cause))
    return lines

"""Finds what keeps one side from running its own code: a build that is stale, missing or shared by both sides."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..records.case import OWN_TESTS, Case
from ..records.requests import Reply
from ..records.result import Reason
from ..records.tree import HEAD_COPY_SUFFIX, Footprint
from .checkout import Base
from .staleness import LoadedFiles, find_stale_files
from .survey import Survey
from .tracing import kernel_libraries_in, trace_calls, trace_imports, usages_in


@dataclass(frozen=True)
class Obstacle:
    """Why one side of an operator cannot be judged by running it."""

    reason: Reason
    message: str


class ObstacleFinder:
    """Looks for each operator's obstacles on demand, and caches the answers, since they take workers or a build."""

    def __init__(self, survey: Survey, base: Base) -> None:
        self._survey, self._testbed, self._base = survey, survey.testbed, base
        # Both caches are keyed by the operator's name.
        self._base_imports: dict[str, Reply[Footprint]] = {}
        self._base_obstacles: dict[str, Obstacle | None] = {}

    def import_at_base(self, case: Case) -> Reply[Footprint]:
        """Import a case's operator in the base's tree, and return the reply, which lists the code that it uses."""
        op = case.operator.name
        if op not in self._base_imports:
            self._base_imports[op] = trace_imports(self._testbed, [case], self._base.tree)[op][0]
        return self._base_imports[op]

    def find_at_head(self, op: str) -> Obstacle | None:
        """Return a reason and message if an operator in the work tree loads a stale built file, or else None.

        A file is stale if it was built before the change edited its sources, and the operator must then not run.
        """
        # A file of tests may not be traceable, so it is taken to load all that anything does.
        traces = self._all_head_traces() if op == OWN_TESTS else self._survey.traces.replies_for(op)
        for path in sorted(self._files_loaded_in(traces).built):
            if path in self._stale_files:
                return Obstacle(Reason.STALE_BUILD, self._stale_files[path])
        return None

    def find_at_base(self, case: Case) -> Obstacle | None:
        """Return why the base must not run a case: it is broken, would run the head's code, or lacks a built file."""
        op = case.operator.name
        if op not in self._base_obstacles:
            self._base_obstacles[op] = self._examine_base(case)
        return self._base_obstacles[op]

    def _examine_base(self, case: Case) -> Obstacle | None:
        """Look for a reason why a case's operator cannot be run at the base, without using the cache."""
        base, op = self._base, case.operator.name
        if base.trouble:
            return Obstacle(Reason.BASE_UNUSABLE, base.trouble)
        footprint = self._survey.footprints.get(op)
        if not footprint:
            if base.native_edits and not case.test_file:
                return Obstacle(Reason.BASE_UNUSABLE, f"what {op} loads could not be traced")
            return None
        borrowed = self._find_lent_files_in_kernel(case, footprint)
        if borrowed:
            return Obstacle(Reason.WRONG_CODE, f"the base's kernel uses the change's {borrowed[0]}, which it was lent")

        lacking = [path for path in base.generated_modules(footprint.kernel) if not (base.root / path).exists()]
        head_libraries = kernel_libraries_in(self._survey.traces.replies_for(op))
        if head_libraries:
            base_libraries = self._find_base_libraries(case)
            if base.native_edits and base_libraries == {(base.work_tree / path).resolve() for path in head_libraries}:
                shared = f"both sides load {min(base_libraries)}, and the change edits {base.native_edits[0]}"
                return Obstacle(Reason.WRONG_CODE, f"{shared}; name a `build` command that builds a checkout in place")
            names = {path.name for path in base_libraries}
            lacking += [
                path for path in sorted(head_libraries) if Path(path).name not in names and path not in base.files
            ]
        if lacking and not base.is_built:
            return Obstacle(Reason.CANNOT_LOAD, f"it lacks {lacking[0]}, which is not in git")
        return None

    def _find_base_libraries(self, case: Case) -> set[Path]:
        """Return the resolved paths of the compiled libraries that a case's kernel loads at the base."""
        calls = self._call_at_base(case) if self._base.native_edits else []
        return {(self._base.root / path).resolve() for path in kernel_libraries_in([self.import_at_base(case), *calls])}

    def _find_lent_files_in_kernel(self, case: Case, head_footprint: Footprint) -> list[str]:
        """List the files copied from the head into the base's checkout that the base's kernel turns out to use.

        They are copied for input makers and references only, and a kernel that uses one is not the base's own.
        `head_footprint` is the trace of the code that the operator uses at the head.
        """
        base = self._base
        kernel_file = head_footprint.kernel.imported.get(case.operator.kernel.path.partition(":")[0])
        if not base.borrows_manifest or not kernel_file:
            return []
        used: set[str] = set()
        for reply in (self.import_at_base(case), *self._call_at_base(case)):
            if reply.answer:
                used.update(reply.answer.kernel.functions, reply.answer.kernel.imported.values())
        lent = {path for path in used if Path(path).stem.endswith(HEAD_COPY_SUFFIX)}
        # A kernel in a new file adapts an old one, and may import other new files. An empty file only marks a package.
        if kernel_file not in base.added:
            lent |= {path for path in used & base.added if (base.work_tree / path).read_bytes().strip()}
        return sorted(lent)

    def _call_at_base(self, case: Case) -> list[Reply[Footprint]]:
        """Call a case once with the base's code, and return in a list the trace of the files and functions it used.

        The list is empty if the case is for another device.
        """
        if self._testbed.device not in case.devices:
            return []
        return trace_calls(self._testbed, [case], self._base.tree).get(case.operator.name, [])

    @cached_property
    def _stale_files(self) -> dict[str, str]:
        """The message for each stale built file that any operator or test file loads, by the file's path."""
        return find_stale_files(
            self._base, self._files_loaded_in(self._all_head_traces()), self._testbed.progress.print_line
        )

    def _all_head_traces(self) -> list[Reply[Footprint]]:
        """List the records of which files and functions each operator and test file uses in the work tree."""
        traces = self._survey.traces
        of_operators = [reply for op in traces.cases for reply in traces.replies_for(op)]
        return [*of_operators, *self._survey.test_file_traces]

    def _files_loaded_in(self, traces: Sequence[Reply[Footprint]]) -> LoadedFiles:
        """Sort the files that these traces loaded into generated modules, libraries, data and sources."""
        base, usages = self._base, usages_in(traces)
        libraries = {path for usage in usages for path in usage.binaries}
        return LoadedFiles(
            modules={path for usage in usages for path in base.generated_modules(usage)},
            libraries={path for path in libraries if Path(path).is_absolute() or base.is_generated(path)},
            data={path for usage in usages for path in base.generated_data(usage)} - libraries,
            sources={path for usage in usages for path in (*usage.imported.values(), *usage.read)},
        )

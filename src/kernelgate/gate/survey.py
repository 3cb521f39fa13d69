"""Selects the operators and test files that a change can affect, from their traces and from the manifest."""

import importlib.util
import itertools
import symtable
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..records.adoption import Lines, is_test_code
from ..records.case import OWN_TESTS, Case
from ..records.requests import Reply
from ..records.tree import Footprint, Usage
from ..run.testbed import Testbed
from ..run.timing import pick_one_case_per_point
from .change import Change
from .dependencies import relevant_pin_changes
from .files import Role
from .footprint_cache import FootprintCache
from .impact import Impact, assess_impact
from .revisions import Revisions
from .tracing import OperatorTraces, kernel_libraries_in, trace_calls, trace_imports, trace_operators, usages_in


@dataclass(frozen=True)
class Survey:
    """Answers which of a testbed's operators and test files a change can affect.

    Traces are made on first use and then kept. That takes the workers, so the first use must not be in a worker slot.
    """

    testbed: Testbed
    change: Change
    revisions: Revisions
    # Operators are imported in any case, since only that shows how they alter each other's modules.
    cache: FootprintCache | None = None

    @cached_property
    def traces(self) -> OperatorTraces:
        """The records of which project files, functions and libraries each operator uses in the work tree.

        They are made on first use, by importing the operators on the workers.
        """
        return trace_operators(self.testbed, self.change)

    @property
    def footprints(self) -> dict[str, Footprint]:
        """The functions and files of the project that each traceable operator uses, by the operator's name."""
        return self.traces.footprints

    @cached_property
    def impact(self) -> Impact:
        """The object that says whether the change can affect some code, built by importing the operators."""
        return assess_impact(self.change, usages_in(self.traces.imports.values()))

    @cached_property
    def test_file_traces(self) -> list[Reply[Footprint]]:
        """The records of which project code each test file uses, for the files that run only if that code changed.

        The files are imported and their names followed, since a traced run of one would take as long as checking it
        does.
        """
        if self.change.runs_everything or not self._has_changed_files():
            return []
        undecided = [case for case in self._test_files() if not self._explain_edited_test_file(case)]
        # An unchanged syntax tree reaches nothing, and importing a library's tests takes most of such a gate.
        if undecided == self._test_files() and all(map(self.change.is_cosmetic, self.change.files)):
            return []
        return trace_imports(self.testbed, undecided, cache=self.cache).get(OWN_TESTS, [])

    @cached_property
    def files_with_changed_pins(self) -> list[str]:
        """The files in which the change pins another version of something that the kernels run with."""
        packages: set[str] = set()
        for op, footprint in self.footprints.items():
            packages |= footprint.kernel.packages
            # An input maker may hand the kernel what to call. A test imports much that no kernel runs with.
            maker_module = (self.traces.cases[op].operator.inputs or "").partition(":")[0]
            if not is_test_code(footprint.inputs.imported.get(maker_module, "")):
                packages |= footprint.inputs.packages
        return list(relevant_pin_changes(self.change, packages))

    def find_affected_units(self) -> dict[str, str]:
        """Return the operators and test files that must run, each with the reason, which is "" if everything runs."""
        if self.change.runs_everything:
            return dict.fromkeys([*self.traces.cases, *(case.id for case in self._test_files())], "")
        reasons = self._select_by_importing()
        if self._has_changed_files():
            reasons |= self._select_by_calling(self.traces.cases.keys() - reasons.keys())
        return reasons | self._select_test_files()

    def explain_reach(self, op: str, ran: Lines) -> str:
        """Return why the change may affect an operator that was seen to execute the lines `ran`, or "" if it cannot."""
        reason = self.impact.reason_to_run([self.traces.imports[op]])
        return reason or str(self.impact.find_traced_cause(Usage(functions=ran)) or "")

    def functions_named_by(self, files: Sequence[Case]) -> dict[str, Lines]:
        """Trace test files, and return by case id the first lines of the project's functions that each refers to."""
        replies = trace_imports(self.testbed, files, cache=self.cache).get(OWN_TESTS, [])
        return {reply.result.id: reply.answer.kernel.functions for reply in replies if reply.answer}

    def is_new_operator(self, op: str, base_root: Path) -> bool:
        """Return whether the base, checked out at `base_root`, lacks an operator's kernel.

        This is for a base without a manifest to say so.
        """
        if op not in self.footprints:
            return op != OWN_TESTS
        usage, change = self.footprints[op].kernel, self.change
        module, _, attributes = self.traces.cases[op].operator.kernel.path.partition(":")
        file = usage.imported.get(module)
        if file and file not in change.added:
            name = attributes.partition(".")[0]
            if file not in change.edits:
                return False
            return name in _global_names(change.work_tree / file) - _global_names(base_root / file)
        # A new file beside the manifest may only adapt an old kernel.
        new_files = usage.functions.keys() & change.added
        if any(not (change.work_tree / path).is_relative_to(change.head.manifest.parent) for path in new_files):
            return True
        return bool(new_files) and new_files == usage.functions.keys()

    def operators_built_from(self, source: str) -> list[str]:
        """List the operators that may run code compiled from a source file: they read it, or load any library."""
        reading = [op for op, footprint in self.footprints.items() if source in footprint.kernel.read]
        loading = [op for op in self.traces.cases if kernel_libraries_in(self.traces.replies_for(op))]
        return sorted({*reading, *loading})

    def _select_by_importing(self) -> dict[str, str]:
        """Return by name the operators that the change is known to affect without calling them, each with the reason.

        The evidence is an edit to the manifest, to a test that gives the inputs, or to code found by importing them.
        """
        reasons = {}
        for op in self.traces.cases:
            reason = (
                self._explain_manifest_change(op)
                or self._explain_edited_caller(op)
                or self.impact.reason_to_run([self.traces.imports[op]])
            )
            if reason:
                reasons[op] = reason
        return reasons

    def _select_by_calling(self, ops: Collection[str]) -> dict[str, str]:
        """Trace calls of operators that seem unaffected, and return those that are affected after all, with reasons."""
        cases = [case for case in self.testbed.cases if case.operator.name in ops]
        if self.change.changes_code:
            perf_cases = pick_one_case_per_point(case for case in cases if case.kind == "perf")
            cases = [case for case in cases if case.kind == "correctness"] + perf_cases
        else:  # prose matters only if a case reads it, which one case of each operator is enough to see
            cases = list({case.operator.name: case for case in reversed(cases)}.values())
        imports, calls = self.traces.imports, trace_calls(self.testbed, cases, cache=self.cache)
        impact = assess_impact(self.change, usages_in(imports.values()), usages_in(itertools.chain(*calls.values())))
        reasons = {op: impact.reason_to_run([imports[op], *calls.get(op, [])]) for op in ops}
        return {op: reason for op, reason in reasons.items() if reason}

    def _select_test_files(self) -> dict[str, str]:
        """Return the case ids of the test files that the change can affect, each with the reason."""
        edited = {case.id: self._explain_edited_test_file(case) for case in self._test_files()}
        reasons = {case_id: reason for case_id, reason in edited.items() if reason}
        impact = assess_impact(self.change, usages_in(self.test_file_traces))
        for reply in self.test_file_traces:
            if reason := impact.reason_to_run([reply]):
                reasons[reply.result.id] = reason
        return reasons

    def _explain_edited_test_file(self, case: Case) -> str:
        """Return how the change edits a test file or the manifest's settings for it, or "" if it edits neither."""
        change = self.change
        assert case.test_file
        if case.test_file.path in change.files:
            return "it is new or changed"
        if reason := self._explain_project_change():
            return reason
        if case not in self.revisions.base.get(OWN_TESTS, []):
            return "its manifest entry changed"
        if case.test_file.is_adopted and change.project and change.project.contracts != change.head.contracts:
            return "an operator's manifest entry changed"
        return ""

    def _explain_edited_caller(self, op: str) -> str:
        """Return a clause that names a changed test or script which gives an operator its inputs, or else ""."""
        callers = {case.caller.file for case in self.revisions.head[op] if case.is_adopted}
        changed = callers & self.change.files.keys()
        return f"{min(changed)} gives it inputs" if changed else ""

    def _explain_manifest_change(self, op: str) -> str:
        """Return how a change to the manifest affects an operator, or "" if none does."""
        if reason := self._explain_project_change():
            return reason
        revisions = self.revisions
        if op in revisions.renamed_operators.values() or revisions.base.get(op) != revisions.head.get(op):
            return "its manifest entry changed"
        return ""

    def _explain_project_change(self) -> str:
        """Return how a change to the manifest affects every operator and test file, or "" if none does."""
        change = self.change
        if not change.project or change.borrows_manifest:
            return "the base has no manifest to compare with"
        if (change.project.pythonpath, change.project.build) != (change.head.pythonpath, change.head.build):
            return "the manifest's `pythonpath` or `build` changed"
        return ""

    def _test_files(self) -> list[Case]:
        """List the selected cases that are test files, for this device or any other."""
        return [case for case in (*self.testbed.cases, *self.testbed.cases_elsewhere) if case.test_file]

    def _has_changed_files(self) -> bool:
        """Return whether the change touches any file besides the manifest and stored baselines."""
        return any(role is not Role.BASELINE for role in self.change.files.values())


def _global_names(file: Path) -> set[str]:
    """Return the names in a Python file's module scope, without importing it. An unreadable file has none."""
    try:
        source = importlib.util.decode_source(file.read_bytes())
        return set(symtable.symtable(source, file.name, "exec").get_identifiers())
    except (OSError, SyntaxError, ValueError):  # it is compiled or broken, which running it will show
        return set()

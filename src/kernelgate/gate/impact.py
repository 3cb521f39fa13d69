"""Decides whether a change reaches some code, given what that code was traced to use of the project.

Every rule about changed files is here, and `Impact.reason_to_run` applies them to operators and test files alike.
For an edited Python file, the rule is coarse so that it is sound:

- If its syntax tree is unchanged, it reaches nothing.
- If only the bodies of functions changed, it reaches the operators that run or name them.
- After any other edit, or if a changed function runs on import, it reaches all that import the file.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..execution.process.spawning import KERNELGATE_DIR
from ..records.adoption import is_pytest_file, is_test_helper
from ..records.case import Case
from ..records.requests import Reply
from ..records.tree import Footprint, Usage
from .change import Change
from .dependencies import relevant_pin_changes
from .files import Role
from .pins import ANYTHING
from .tracing import usages_in

# Tracing cannot show who depends on a file with one of these roles, so it reaches everything.
_UNTRACEABLE_ROLES = {
    Role.NATIVE_SOURCE: "may be compiled into any kernel",
    Role.BUILD_INPUT: "may be built into any kernel",
    Role.OTHER: "is not Python, so anything might read it",
}


@dataclass(frozen=True)
class ReachingChange:
    """A changed file, and the way in which it reaches some code."""

    file: str
    how: str

    def __str__(self) -> str:
        return f"{self.file} {self.how}"


@dataclass(frozen=True)
class Impact:
    """What a change can affect, among code that shares worker processes. Build one with `assess_impact`."""

    change: Change
    # The changed files whose import may now do something else, each with the reason.
    import_changes: dict[str, str]
    # The files that any of the traced code imports.
    imported: set[str]
    # The files whose globals were altered while that code was imported.
    mutated: set[str]
    # A changed file that reaches everything, if there is one.
    global_cause: ReachingChange | None

    def reason_to_run(self, traces: Sequence[Reply[Footprint]]) -> str:
        """Return why the change may affect the operator or test file with these traces, or "" if it cannot."""
        for cause in self._candidate_causes(usages_in(traces)):
            if cause:
                return str(cause)
        change = self.change
        untraced = [reply.result for reply in traces if not reply.answer]
        if untraced and (change.paths_with_role(Role.PINS) or change.changes_code):
            suspects = [*change.paths_with_role(Role.PYTHON), *change.files]
            # An error shows again, and in full, when the case runs.
            why = f" ({untraced[0].message})" if untraced[0].verdict == "skipped" else ""
            return f"it could not be traced{why}, so {suspects[0]} may affect it"
        return ""

    def find_traced_cause(self, usage: Usage) -> ReachingChange | None:
        """Return a changed file that some traced code read, ran or imported, and how it did, or None if there is none.

        `usage` records the files and functions that the code used. Edits to comments never count.
        """
        read = usage.read & self.change.files.keys()
        if read:
            return ReachingChange(min(read), "is read by it")
        edited = _files_with_edited_functions(self.change, usage.functions)
        if edited:
            return ReachingChange(edited[0], "changes code that it uses")
        imported = self.import_changes.keys() & {*usage.imported.values(), *usage.functions}
        if imported:
            path = min(imported)
            return ReachingChange(path, f"{self.import_changes[path]}, and it imports that file")
        return None

    def _candidate_causes(self, usages: Sequence[Usage]) -> Iterator[ReachingChange | None]:
        """Yield each possible reason why the change affects some traced code, the most specific first.

        A reason is a changed file and how it reaches the code, or None where a rule finds nothing. `usages` record the
        files, functions and packages that the code used.
        """
        yield from map(self.find_traced_cause, usages)
        yield self._find_pin_cause(usages)
        yield self.global_cause
        yield from map(self._find_indirect_cause, usages)

    def _find_pin_cause(self, usages: Sequence[Usage]) -> ReachingChange | None:
        """Return a file that changes the pinned version of a package which some traced code needs, or None.

        `usages` record the packages that the code imported. The answer also says which dependency changed.
        """
        packages = {package for usage in usages for package in usage.packages}
        for path, distribution in relevant_pin_changes(self.change, packages).items():
            what = "what may be any dependency" if distribution == ANYTHING else distribution
            return ReachingChange(path, f"changes the pin of {what}")
        return None

    def _find_indirect_cause(self, usage: Usage) -> ReachingChange | None:
        """Return a changed file that may affect some code although its trace does not show it, and how, or None.

        It may do so through a dynamic import, a monkey patch or a generated file. `usage` records the files and
        functions that the code was seen to use.
        """
        change = self.change
        # What a file imports is not known if it was run without being imported, as a benchmark is.
        has_unknown_imports = usage.imports_by_name or any(path.endswith(".py") for path in usage.read)
        mutated = sorted(self.mutated.intersection(usage.imported.values()))
        for path, how in sorted(self.import_changes.items()):
            if is_pytest_file(path):
                continue
            if has_unknown_imports:
                return ReachingChange(path, f"{how}, and it may import any file")
            if mutated and path in self.imported:
                return ReachingChange(path, f"{how}, and may alter {mutated[0]}, which it imports")
        edited = sorted(
            path for path, edit in change.edits.items() if not edit.is_cosmetic and not is_pytest_file(path)
        )
        if edited and usage.may_load_any_module:
            return ReachingChange(edited[0], "changes code, and it may import and call any file")
        if usage.binaries or usage.starts_a_script or change.generated_modules(usage) or change.generated_data(usage):
            if edited:
                return ReachingChange(edited[0], "may generate or serve a file that it loads")
            for path in change.paths_with_role(Role.PINS):
                return ReachingChange(path, "may pin a tool that builds a file that it loads")
        return None


def assess_impact(change: Change, on_import: Sequence[Usage], on_call: Sequence[Usage] = ()) -> Impact:
    """Build the `Impact` that answers whether a change can affect a given operator or test file.

    `on_import` and `on_call` record the files and functions used by all the code that shares worker processes, since
    one module may patch another. The first was traced before any operator was called, and the second during calls.
    """
    # Only what imports alter counts. A call that fills its own module's cache is no sign of a patch.
    mutated = {path for usage in on_import for path in usage.mutated}
    imported: set[str] = set()
    import_changes = {}
    for usage in (*on_import, *on_call):
        imported.update(usage.imported.values())
        for path in _files_with_edited_functions(change, usage.on_import):
            import_changes[path] = "changes code that runs on import"
    for path, edit in change.edits.items():
        if path in change.added:
            import_changes[path] = "is new"
        elif edit.changes_module:
            import_changes[path] = "changes more than the bodies of functions"
    global_cause = _find_global_cause(change)
    if not global_cause and any(usage.may_load_any_module for usage in (*on_import, *on_call)):
        global_cause = _find_untraced_import(import_changes, on_import)
    return Impact(change, import_changes, imported, mutated, global_cause)


def find_edited_input_source(change: Change, case: Case) -> str:
    """Return an edited file that may make the inputs of a case taken from the project's own tests, or else "".

    That is the test or script that makes the call, or a helper that tests share.
    """
    if not case.is_adopted:
        return ""
    caller_file = case.caller.file
    for path, edit in change.edits.items():
        if edit.is_cosmetic or path in change.added:
            continue
        if path == caller_file or is_test_helper(path):
            return path
    return ""


def has_edited_data_files(change: Change) -> bool:
    """Return whether the change edits a file of unknown purpose, which an input maker or a reference might read."""
    return any(not Path(path).parts[0].startswith(".git") for path in change.paths_with_role(Role.OTHER))


def _find_global_cause(change: Change) -> ReachingChange | None:
    """Return a changed file that any case may depend on, whatever that case is seen to use."""
    for path, role in change.files.items():
        if (change.work_tree / path).resolve().is_relative_to(KERNELGATE_DIR.resolve()):
            return ReachingChange(path, "is part of kernelgate itself")
        if role in _UNTRACEABLE_ROLES:
            return ReachingChange(path, _UNTRACEABLE_ROLES[role])
        if role is Role.PYTHON and path not in change.edits and not is_pytest_file(path):
            return ReachingChange(path, "is deleted, and something may have looked for it")
    return None


def _find_untraced_import(import_changes: Mapping[str, str], on_import: Sequence[Usage]) -> ReachingChange | None:
    """Return a file whose import may now do something else and was not traced, so that it may patch any module."""
    traced = {path for usage in on_import for path in usage.imported.values()}
    for path, how in sorted(import_changes.items()):
        if path not in traced and not is_pytest_file(path):
            return ReachingChange(path, f"{how}, and may alter any module if an operator imports it by name")
    return None


def _files_with_edited_functions(change: Change, functions: dict[str, set[int]]) -> list[str]:
    """List the files in which the change edits one of `functions`, which gives their first lines by file."""
    edited = sorted(functions.keys() & change.edits.keys())
    return [path for path in edited if functions[path] & change.edits[path].function_lines]

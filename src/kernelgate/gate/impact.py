"""Says whether a change reaches an operator, given what the operator uses of the project.

For an edited Python file, the rule is coarse so that it is sound:

- If its syntax tree is unchanged, it reaches nothing.
- If only the bodies of functions changed, it reaches the operators that run or name them.
- After any other edit, or if a changed function runs on import, it reaches all that import the file.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..execution.process.spawning import PLATFORM
from ..records.tree import Usage
from .checkout import VERSION_FILES, Base
from .files import Role

_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
_DOUBTS = {
    Role.NATIVE_SOURCE: "may be compiled into any kernel",
    Role.BUILD_INPUT: "may be built into any kernel",
    Role.OTHER: "is not Python, so anything might read it",
}


@dataclass(frozen=True)
class Cause:
    """Why something must run."""

    file: str
    how: str

    def __str__(self) -> str:
        return f"{self.file} {self.how}"


class Impact:
    def __init__(self, base: Base, on_loading: Sequence[Usage], on_running: Sequence[Usage] = ()) -> None:
        """Take the usages of all the operators, since they share processes: before any is called, and after."""
        self._base = base
        # Only what imports alter counts. A call that fills its own module's cache is no sign of a patch.
        self._mutated = {path for usage in on_loading for path in usage.mutated}
        self.imported: set[str] = set()
        # The changed files whose import may now do something else, each with the reason.
        self._import_changes: dict[str, str] = {}
        for usage in (*on_loading, *on_running):
            self.imported.update(usage.imported.values())
            for path in self._with_changed_functions(usage.on_import):
                self._import_changes[path] = "changes code that runs on import"
        for path, edit in base.edits.items():
            if path in base.added:
                self._import_changes[path] = "is new"
            elif edit.changes_module:
                self._import_changes[path] = "changes more than the bodies of functions"

    def cause(self, usage: Usage, counts_comments: bool = False) -> Cause | None:
        """Name a changed file that this usage is known to depend on. Comments never count."""
        for path in sorted(usage.read & self._base.files.keys()):
            return Cause(path, "is read by it")
        for path in self._with_changed_functions(usage.functions):
            return Cause(path, "changes code that it uses")
        for path in sorted(self._import_changes.keys() & {*usage.imported.values(), *usage.functions}):
            return Cause(path, f"{self._import_changes[path]}, and it imports that file")
        return None

    def doubt(self, usage: Usage) -> Cause | None:
        """Name a changed Python file that may reach this usage by a way that tracing cannot see."""
        # What a file imports is not known if it was run without being imported, as a benchmark is.
        has_unknown_imports = usage.imports_by_name or any(path.endswith(".py") for path in usage.read)
        mutated = sorted(self._mutated.intersection(usage.imported.values()))
        for path in sorted(self._import_changes):
            if is_a_test(path):
                continue
            if has_unknown_imports:
                return Cause(path, f"{self._import_changes[path]}, and it may import any file")
            if mutated and path in self.imported:
                return Cause(path, f"{self._import_changes[path]}, and may alter {mutated[0]}, which it imports")
        if usage.binaries or usage.starts_a_script or self.generated(usage) or self.generated_data(usage):
            for path, edit in sorted(self._base.edits.items()):
                if not edit.is_cosmetic and not is_a_test(path):
                    return Cause(path, "may generate or serve a file that it loads")
            for path in self._base.having(Role.PINS):
                return Cause(path, "may pin a tool that builds a file that it loads")
        return None

    def generated(self, usage: Usage) -> list[str]:
        """List the modules of a usage that git ignores, other than the one that holds a version number."""
        paths = sorted(set(usage.imported.values()) - usage.binaries)
        return [path for path in paths if Path(path).name not in VERSION_FILES and self._base.is_generated(path)]

    def generated_data(self, usage: Usage) -> list[str]:
        """List the other files that a usage reads and git ignores."""
        return [path for path in sorted(usage.read) if "__pycache__" not in path and self._base.is_generated(path)]

    def _with_changed_functions(self, functions: dict[str, set[int]]) -> list[str]:
        """List the files in which the change edits one of these functions."""
        edits = self._base.edits
        return [
            path for path in sorted(functions.keys() & edits.keys()) if functions[path] & edits[path].function_lines
        ]


def doubt_about_all(base: Base) -> Cause | None:
    """Name a changed file that any case may depend on, whatever it is seen to use."""
    for path, role in base.files.items():
        if (base.work_tree / path).resolve().is_relative_to(PLATFORM.resolve()):
            return Cause(path, "is part of kernelgate itself")
        if role in _DOUBTS:
            return Cause(path, _DOUBTS[role])
        if role is Role.PYTHON and path not in base.edits and not is_a_test(path):
            return Cause(path, "is deleted, and something may have looked for it")
    return None


def is_a_test(path: str) -> bool:
    return bool(_TEST_FILE.fullmatch(Path(path).name))

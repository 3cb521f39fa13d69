"""A project's own pytest files, each as one correctness case."""

from collections.abc import Sequence
from pathlib import Path

from ..records.case import OWN_TESTS, Callee, Case, Device, Operator
from .validation import Mistake

# They bring their own references and inputs.
_OPERATOR = Operator(OWN_TESTS, Callee("pytest:main"), "pytest:main", "pytest:main")


def as_cases(root: Path, patterns: Sequence[str], devices: list[Device], must_match: bool) -> list[Case]:
    files: set[Path] = set()
    for index, pattern in enumerate(patterns):
        matches = list(root.glob(pattern))
        found = [path for match in matches if match.is_dir() for path in match.rglob("test_*.py")]
        if not (found := found + [match for match in matches if match.suffix == ".py"]) and must_match:
            raise Mistake(f"tests[{index}]", f"no test file in {root} matches {pattern!r}")
        files.update(found)
    names = sorted(path.relative_to(root).as_posix() for path in files)
    return [
        Case(f"{OWN_TESTS}/{name}", "correctness", _OPERATOR, {}, devices=devices, test_file=name) for name in names
    ]

"""A project's own pytest files, each as one correctness case."""

from collections.abc import Sequence
from pathlib import Path

from ..records.case import OWN_TESTS, Callee, Case, Device, Operator
from .schema import TestFiles
from .validation import Mistake

# They bring their own references and inputs.
_OPERATOR = Operator(OWN_TESTS, Callee("pytest:main"), "pytest:main", "pytest:main")


def as_cases(root: Path, entries: Sequence[TestFiles], devices: list[Device], must_match: bool) -> list[Case]:
    """A file that several entries match takes the devices of the last."""
    files: dict[str, list[Device]] = {}
    for index, entry in enumerate(entries):
        matches = list(root.glob(entry.path))
        found = [path for match in matches if match.is_dir() for path in match.rglob("test_*.py")]
        if not (found := found + [match for match in matches if match.suffix == ".py"]) and must_match:
            raise Mistake(f"tests[{index}]", f"no test file in {root} matches {entry.path!r}")
        files |= {path.relative_to(root).as_posix(): entry.devices or devices for path in found}
    return [
        Case(f"{OWN_TESTS}/{name}", "correctness", _OPERATOR, {}, devices=files[name], test_file=name)
        for name in sorted(files)
    ]

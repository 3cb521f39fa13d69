"""Matches the base's operators and cases with the work tree's."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from ..manifest.project import Project
from ..manifest.values import case_id
from ..records.case import Case, Operator
from .files import ChangedFiles
from .imports import Imports


class Revisions:
    def __init__(self, base: Project | None, head: Project, files: ChangedFiles) -> None:
        self.base, self.head, self.files = base, head, files
        self._imports = Imports([(head.root / folder).resolve() for folder in head.pythonpath])
        self.ours = _by_operator(head.cases)
        theirs = _by_operator(base.cases if base else [])
        self.renamed = _renamed(theirs, self.ours)
        # Under the work tree's names and ids, so that they can be looked up by them.
        self.theirs = {
            self.renamed.get(op, op): _under(self.renamed.get(op, op), cases) for op, cases in theirs.items()
        }

    @cached_property
    def base_cases(self) -> list[Case]:
        return [case for cases in self.theirs.values() for case in cases]

    def changes_behind(self, *paths: str | None) -> set[Path]:
        return self.files.touching(self._imports.reach(filter(None, paths)))

    def can_affect(self, op: str) -> bool:
        """When in doubt, it can."""
        ours = self.ours[op]
        if self.files.pins or not self.base or self.base.pythonpath != self.head.pythonpath:
            return True
        if op in self.renamed.values() or self.theirs.get(op) != ours or ours[0].test_file:
            return True
        it = ours[0].operator
        # A change to kernelgate itself, where it is part of the repository, can affect anything.
        return bool(self.changes_behind(it.kernel.path, it.reference, it.inputs, it.truth, it.comparer, "kernelgate:"))


def _by_operator(cases: Sequence[Case]) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[case.operator.name].append(case)
    return dict(groups)


def _renamed(theirs: dict[str, list[Case]], ours: dict[str, list[Case]]) -> dict[str, str]:
    """A name that went and one that came are one operator if they name the same kernel, or differ in nothing else."""

    def same(old: Operator, new: Operator) -> bool:
        return old.kernel == new.kernel

    def alike(old: Operator, new: Operator) -> bool:
        return (old.reference, old.inputs) == (new.reference, new.inputs)

    renamed: dict[str, str] = {}
    for matches in (same, alike):
        gone = [op for op in theirs if op not in ours and op not in renamed]
        came = [op for op in ours if op not in theirs and op not in renamed.values()]
        pairs = [(old, new) for old in gone for new in came if matches(theirs[old][0].operator, ours[new][0].operator)]
        names = [name for pair in pairs for name in pair]
        renamed |= {old: new for old, new in pairs if names.count(old) == names.count(new) == 1}
    return renamed


def _under(op: str, cases: list[Case]) -> list[Case]:
    if cases[0].operator.name == op:
        return cases
    return [
        replace(case, id=case_id(op, case.params, case.mode), operator=replace(case.operator, name=op))
        for case in cases
    ]

"""Matches the base's operators and cases with the head's, across renamed operators and axes."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from ..manifest.values import case_id
from ..records.case import Case, Operator


@dataclass(frozen=True)
class Revisions:
    """Each operator's cases on both sides. The base's cases go by the head's names and ids, and keep their values."""

    # The cases as the two manifests give them.
    original_base: Sequence[Case]
    original_head: Sequence[Case]
    # The head's id for each of the base's cases that has the same inputs under another id.
    renamed_cases: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def head(self) -> dict[str, list[Case]]:
        """The head's cases, by operator."""
        return _group_by_operator(self.original_head)

    @cached_property
    def base(self) -> dict[str, list[Case]]:
        """The base's cases grouped by operator, with renamed operators and case ids translated to the head's."""
        by_operator = {}
        for op, cases in self._original_base_by_operator.items():
            renamed = [self._rename_operator_and_axes(op, case) for case in cases]
            by_operator[op] = [replace(case, id=self.renamed_cases.get(case.id, case.id)) for case in renamed]
        return by_operator

    @property
    def base_cases(self) -> list[Case]:
        """All the base's cases, under the head's names and ids."""
        return [case for cases in self.base.values() for case in cases]

    @cached_property
    def renamed_operators(self) -> dict[str, str]:
        """The head's name for each operator that the change renames."""
        return _match_renamed_operators(_group_by_operator(self.original_base), self.head)

    @cached_property
    def renamed_axes(self) -> dict[str, dict[str, str]]:
        """For each operator, a map from the old to the new name of each case parameter that the change renames.

        Operators go by their names at the head.
        """
        originals = self._original_base_by_operator
        return {op: _match_renamed_axes(cases, self.head.get(op, [])) for op, cases in originals.items()}

    @cached_property
    def stored_ids(self) -> dict[str, str]:
        """The id under which the base's stored baseline knows each case, by the head's id."""
        ids: dict[str, str] = {}
        for op, cases in self._original_base_by_operator.items():
            ids |= {self._rename_operator_and_axes(op, case).id: case.id for case in cases}
        return ids | {new: ids[old] for old, new in self.renamed_cases.items()}

    def with_case_ids(self, renamed_cases: Mapping[str, str]) -> "Revisions":
        """Return a copy in which some of the base's cases take the ids of head cases that have the same inputs."""
        return dataclasses.replace(self, renamed_cases=renamed_cases)

    def port_to_base(self, case: Case) -> Case:
        """Rewrite one of the head's cases for the base's version of its operator, without its `xfail` entries."""
        op = case.operator.name
        old_names = {new: old for old, new in self.renamed_axes[op].items()}
        params = {old_names.get(key, key): value for key, value in case.params.items()}
        return self.with_head_targets(replace(case, operator=self.base[op][0].operator, params=params, xfail=[]))

    def with_head_targets(self, case: Case) -> Case:
        """Return one of the base's cases with the head's targets, so that both sides are compiled for the same GPUs."""
        at_head = self.head.get(case.operator.name)
        if not at_head:
            return case
        return replace(case, operator=replace(case.operator, targets=at_head[0].operator.targets))

    def port_to_head(self, case: Case) -> Case:
        """Rewrite one of the base's cases for the head's version of its operator."""
        op = case.operator.name
        params = {self.renamed_axes[op].get(key, key): value for key, value in case.params.items()}
        return replace(case, operator=self.head[op][0].operator, params=params)

    @cached_property
    def _original_base_by_operator(self) -> dict[str, list[Case]]:
        """The base's cases as its manifest gives them, by the head's name for their operator."""
        groups = _group_by_operator(self.original_base)
        return {self.renamed_operators.get(op, op): cases for op, cases in groups.items()}

    def _rename_operator_and_axes(self, op: str, case: Case) -> Case:
        """Return a base case with the id and operator name that it would have at the head, so the two can be matched.

        `op` is the head's name for the operator. The id uses the head's parameter names, while the parameters keep
        theirs.
        """
        axes = self.renamed_axes[op]
        if not axes and op == case.operator.name:
            return case
        params = {axes.get(key, key): value for key, value in case.params.items()}
        return replace(case, id=case_id(op, params, case.mode), operator=replace(case.operator, name=op))


def _group_by_operator(cases: Sequence[Case]) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[case.operator.name].append(case)
    return dict(groups)


def _match_renamed_operators(base: dict[str, list[Case]], head: dict[str, list[Case]]) -> dict[str, str]:
    """Map each removed operator to the only added one with the same kernel, or else the same reference and inputs."""

    def has_same_kernel(old: Operator, new: Operator) -> bool:
        """Return whether two operators name the same kernel."""
        return old.kernel == new.kernel

    def has_same_reference_and_inputs(old: Operator, new: Operator) -> bool:
        """Return whether two operators name the same reference and input maker, and do have an input maker."""
        return bool(old.inputs) and (old.reference, old.inputs) == (new.reference, new.inputs)

    renamed: dict[str, str] = {}
    for matches in (has_same_kernel, has_same_reference_and_inputs):
        removed = [op for op in base if op not in head and op not in renamed]
        added = [op for op in head if op not in base and op not in renamed.values()]
        pairs = []
        for old in removed:
            pairs += [(old, new) for new in added if matches(base[old][0].operator, head[new][0].operator)]
        names = [name for pair in pairs for name in pair]
        renamed |= {old: new for old, new in pairs if names.count(old) == names.count(new) == 1}
    return renamed


def _match_renamed_axes(base: list[Case], head: list[Case]) -> dict[str, str]:
    """Detect renamed parameters between an operator's base cases and head cases, and map old names to new.

    A removed parameter matches the added one with which it shares the most values, if it shares any.
    """
    old, new = _values_by_axis(base), _values_by_axis(head)
    added = [axis for axis in new if axis not in old]
    renamed = {}
    for axis, values in old.items():
        if axis in new:
            continue
        overlaps = {other: len(values & new[other]) for other in added}
        if any(overlaps.values()):
            renamed[axis] = max(overlaps, key=overlaps.__getitem__)
            added.remove(renamed[axis])
    return renamed


def _values_by_axis(cases: list[Case]) -> dict[str, set[str]]:
    """Map each parameter name of some cases to the set of the `repr`s of its values. A range counts as one value."""
    values = defaultdict(set)
    for case in cases:
        for axis, value in case.params.items():
            values[axis].add(repr(case.ranges.get(axis, value)))
    return values

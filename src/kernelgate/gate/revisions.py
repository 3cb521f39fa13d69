"""Matches the base's operators and cases with the change's, across renamed operators and axes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ..manifest.values import case_id
from ..records.case import Case, Operator


class Revisions:
    """Each operator's cases on both sides. The base's go by the change's names and ids, and keep their values."""

    def __init__(self, base: Sequence[Case], head: Sequence[Case]) -> None:
        self.head, original = _by_operator(head), _by_operator(base)
        self.renamed = _renamed_operators(original, self.head)
        self.renamed_axes: dict[str, dict[str, str]] = {}
        self.base: dict[str, list[Case]] = {}
        # The id under which the base's baseline knows a case.
        self.stored_ids: dict[str, str] = {}
        for old_name, cases in original.items():
            name = self.renamed.get(old_name, old_name)
            axes = self.renamed_axes[name] = _renamed_axes(cases, self.head.get(name, []))
            self.base[name] = [_under(name, axes, case) for case in cases] if axes or name != old_name else cases
            self.stored_ids |= {new.id: old.id for old, new in zip(cases, self.base[name], strict=True)}

    @property
    def base_cases(self) -> list[Case]:
        return [case for cases in self.base.values() for case in cases]

    def for_the_base(self, case: Case) -> Case:
        """Put one of the change's cases to the base's version of its operator."""
        op = case.operator.name
        old_names = {new: old for old, new in self.renamed_axes[op].items()}
        params = {old_names.get(key, key): value for key, value in case.params.items()}
        return replace(case, operator=self.base[op][0].operator, params=params, xfail=[])

    def for_the_change(self, case: Case) -> Case:
        """Put one of the base's cases to the change's version of its operator."""
        op = case.operator.name
        params = {self.renamed_axes[op].get(key, key): value for key, value in case.params.items()}
        return replace(case, operator=self.head[op][0].operator, params=params)

    def pair(self, twins: Mapping[str, str]) -> None:
        """Give some of the base's cases the ids of the change's cases that have the same inputs."""
        self.stored_ids |= {new: self.stored_ids[old] for old, new in twins.items()}
        self.base = {op: [replace(it, id=twins.get(it.id, it.id)) for it in cases] for op, cases in self.base.items()}


def _by_operator(cases: Sequence[Case]) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[case.operator.name].append(case)
    return dict(groups)


def _renamed_operators(base: dict[str, list[Case]], head: dict[str, list[Case]]) -> dict[str, str]:
    """Pair a name that went with one that came, if they have the same kernel, or the same reference and inputs."""

    def same(old: Operator, new: Operator) -> bool:
        return old.kernel == new.kernel

    def alike(old: Operator, new: Operator) -> bool:
        return bool(old.inputs) and (old.reference, old.inputs) == (new.reference, new.inputs)

    renamed: dict[str, str] = {}
    for matches in (same, alike):
        gone = [op for op in base if op not in head and op not in renamed]
        came = [op for op in head if op not in base and op not in renamed.values()]
        pairs = [(old, new) for old in gone for new in came if matches(base[old][0].operator, head[new][0].operator)]
        names = [name for pair in pairs for name in pair]
        renamed |= {old: new for old, new in pairs if names.count(old) == names.count(new) == 1}
    return renamed


def _renamed_axes(base: list[Case], head: list[Case]) -> dict[str, str]:
    """Pair a key that went with one that came, if it is the one that shares most of its values."""

    def values_by_key(cases: list[Case]) -> dict[str, set[str]]:
        values = defaultdict(set)
        for case in cases:
            for key, value in case.params.items():
                values[key].add(repr(case.ranges.get(key, value)))
        return values

    old, new = values_by_key(base), values_by_key(head)
    came, renamed = [key for key in new if key not in old], {}
    for key in (key for key in old if key not in new):
        if sharing := [other for other in came if old[key] & new[other]]:
            renamed[key] = max(sharing, key=lambda other: len(old[key] & new[other]))
            came.remove(renamed[key])
    return renamed


def _under(op: str, axes: Mapping[str, str], case: Case) -> Case:
    params = {axes.get(key, key): value for key, value in case.params.items()}
    return replace(case, id=case_id(op, params, case.mode), operator=replace(case.operator, name=op))

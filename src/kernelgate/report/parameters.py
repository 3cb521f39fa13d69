"""Relate failures to the parameters of their cases, so that the value at fault stands out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..records.result import Result

_MAX_VALUES_LISTED = 6


@dataclass
class PassFailCounts:
    """How many of the cases with one value of a parameter failed, and how many passed."""

    failed: int = 0
    passed: int = 0

    @property
    def status(self) -> str:
        """Return "failed", "passed", "mixed" for both, or "skipped" for neither. The HTML report styles each."""
        if self.failed:
            return "mixed" if self.passed else "failed"
        return "passed" if self.passed else "skipped"


class _ParameterCondition(NamedTuple):
    """A condition on one parameter, such as "n ≥ 5", and how many values it mentions."""

    text: str
    value_count: int


def count_verdicts_by_parameter(results: Sequence[Result]) -> dict[str, dict[str, PassFailCounts]]:
    """Count passes and failures by parameter and then by value, for each parameter that takes several values."""
    by_parameter: defaultdict[str, defaultdict[str, PassFailCounts]] = defaultdict(lambda: defaultdict(PassFailCounts))
    for result in results:
        for name, value in result.params.items():
            counts = by_parameter[name][str(value)]
            if result.verdict == "failed":
                counts.failed += 1
            elif result.verdict == "passed":
                counts.passed += 1
    return {
        name: {value: by_value[value] for value in sorted(by_value, key=_numbers_first)}
        for name, by_value in by_parameter.items()
        if len(by_value) > 1
    }


def _numbers_first(value: str) -> tuple[bool, int, str]:
    """Return a sort key that puts whole numbers first, in numerical order, and other text after them."""
    if value.isdecimal():
        return False, int(value), value
    return True, 0, value


def find_failure_conditions(bad: Sequence[Result], good: Sequence[Result]) -> list[str]:
    """Return conditions on one parameter, such as "n ≥ 5", that all bad cases meet and no good one, simplest first."""
    if not bad or not good:
        return []
    names = list(bad[0].params)
    if bad[0].mode:
        names.append("mode")
    conditions = []
    for name in names:
        if condition := _find_separating_condition(name, _parameter_values(bad, name), _parameter_values(good, name)):
            conditions.append(condition)
    conditions.sort(key=lambda condition: condition.value_count)
    return [condition.text for condition in conditions]


def _parameter_values(results: Sequence[Result], name: str) -> list[Any]:
    """Return each result's value of the named parameter, or None where it has none. The mode counts as a parameter."""
    return [({"mode": result.mode} | result.params).get(name) for result in results]


def _find_separating_condition(name: str, bad: list[Any], good: list[Any]) -> _ParameterCondition | None:
    """Return a bound or a short list that covers a parameter's bad values and none of its good ones, or None."""
    if None in bad or all(value is None for value in good):
        return None
    distinct_bad = dict.fromkeys(map(str, bad))
    if any(str(value) in distinct_bad for value in good):
        return None
    if len(distinct_bad) > 1 and all(type(value) is int for value in bad + good):
        if min(bad) > max(good):
            return _ParameterCondition(f"{name} ≥ {min(bad)}", 1)
        if max(bad) < min(good):
            return _ParameterCondition(f"{name} ≤ {max(bad)}", 1)
    if len(distinct_bad) <= _MAX_VALUES_LISTED:
        return _ParameterCondition(f"{name} = {', '.join(distinct_bad)}", len(distinct_bad))
    return None

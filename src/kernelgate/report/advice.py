"""Write the manifest entries that reports and messages advise, as TOML that can be pasted."""

import json
import math
from collections.abc import Sequence

from ..records.metrics import metric
from ..records.result import Comparison, Result

# An advised limit is this much above the measured change, so that the next run's noise does not exceed it.
_HEADROOM = 0.1


def format_accept_entry(**keys: str | Sequence[str]) -> str:
    """Return the TOML of an `[[accept]]` table, which a user can paste into the manifest to allow an intended change.

    It has the given keys, and a placeholder reason that the user is to reword.
    """
    return _format_entry("accept", {name: json.dumps(value, ensure_ascii=False) for name, value in keys.items()})


def format_unguarded_entry(path: str) -> str:
    """Return the TOML of an `[[unguarded]]` table, which tells kernelgate that the file at `path` need not be checked.

    It has a placeholder reason that the user is to reword.
    """
    return _format_entry("unguarded", {"paths": json.dumps([path], ensure_ascii=False)})


def advise_on_regressions(op: str, results: Sequence[Result]) -> str:
    """Return TOML to paste into the manifest to accept every performance regression in an operator's results.

    It is an `[[accept]]` table with a limit for each metric that regressed or is undecided, or "" if there is none.
    """
    limits: dict[str, float] = {}
    for result in results:
        for comparison in result.comparisons:
            key = metric(comparison.metric).key
            if key and comparison.verdict in ("regressed", "undecided"):
                limits[key] = max(limits.get(key, 0), _find_sufficient_limit(comparison))
    if not limits:
        return ""
    up_to = ", ".join(f"{key} = {limit:g}" for key, limit in limits.items())
    return _format_entry("accept", {"op": json.dumps(op, ensure_ascii=False), "up_to": f"{{ {up_to} }}"})


def advise_on_layouts(results: Sequence[Result]) -> str:
    """Return a TOML line such as `contiguous = ["x"]`, with the arguments that gave wrong results when not contiguous.

    A user can paste it into the manifest to declare that callers always pass those dense. It is "" if there are none.
    """
    arguments = []
    for result in results:
        for finding in result.findings:
            arguments += finding.contiguous
    if not arguments:
        return ""
    return f"contiguous = {json.dumps(list(dict.fromkeys(arguments)), ensure_ascii=False)}"


def _find_sufficient_limit(comparison: Comparison) -> float:
    """Return a limit to suggest to the user that is just large enough to accept the regression that `comparison` shows.

    It is the value for `up_to` in an `[[accept]]` table: an increase in a count, or a fraction with some headroom.
    """
    if metric(comparison.metric).is_accepted_by_count:
        return math.ceil(comparison.after.typical - comparison.before.typical)
    if not comparison.before.typical:  # any limit allows a change from zero
        return 1
    ratio = comparison.ratio
    if comparison.verdict == "undecided" and comparison.interval:
        _, ratio = comparison.interval
    return max(math.ceil(100 * (ratio - 1) * (1 + _HEADROOM)), 1) / 100


def _format_entry(table: str, values: dict[str, str]) -> str:
    """Return the TOML text of a `[[table]]` section with these keys and values, and a placeholder `reason`.

    The values are formatted as TOML already.
    """
    lines = [f"[[{table}]]", *(f"{name} = {value}" for name, value in values.items()), 'reason = "Say why"']
    return "\n".join(lines)

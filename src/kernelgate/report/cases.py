"""Print the output of `kernelgate list`."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ..records.case import Case
from .terminal import open_console, safe_text


def print_cases(cases: Sequence[Case]) -> None:
    """Print each operator's number of cases, and then their ids. An id that several tables give is printed once."""
    by_operator: defaultdict[str, defaultdict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        by_operator[case.operator.name][case.id].append(case)
    console = open_console()
    for name, by_id in by_operator.items():
        kinds = Counter(same_id[0].kind for same_id in by_id.values())
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        console.print(safe_text(name, "bold") + safe_text(f": {counts}"))
        lines = [f"  {case_id}{_describe_restrictions(same_id)}" for case_id, same_id in by_id.items()]
        console.out("\n".join(safe_text(line).plain for line in lines))


def _describe_restrictions(same_id: list[Case]) -> str:
    """Return a suffix such as "  (cuda only, nightly)" on where and when a test case runs, or "" if it always does.

    `same_id` holds the cases that share one id. A restriction is named only if all of them have it.
    """
    devices = {device for case in same_id for device in case.devices}
    restrictions = []
    if len(devices) == 1:
        restrictions.append(f"{devices.pop()} only")
    if all(case.tier == "nightly" for case in same_id):
        restrictions.append("nightly")
    return f"  ({', '.join(restrictions)})" if restrictions else ""

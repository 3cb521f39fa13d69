"""What `list` prints."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ..records.case import Case
from .terminal import open_console, plain


def print_cases(cases: Sequence[Case]) -> None:
    by_operator: defaultdict[str, defaultdict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        by_operator[case.operator.name][case.id].append(case)
    console = open_console()
    for name, by_id in by_operator.items():
        kinds = Counter(twins[0].kind for twins in by_id.values())
        console.print(plain(name, "bold") + plain(f": {', '.join(f'{n} {kind}' for kind, n in kinds.items())}"))
        console.out("\n".join(plain(f"  {case_id}{_limits(twins)}").plain for case_id, twins in by_id.items()))


def _limits(twins: list[Case]) -> str:
    """Say to which device or tier an id is limited, over all the tables that give it."""
    devices = {device for case in twins for device in case.devices}
    limits = [f"{device} only" for device in devices if len(devices) == 1]
    limits += ["nightly"] * all(case.tier == "nightly" for case in twins)
    return f"  ({', '.join(limits)})" if limits else ""

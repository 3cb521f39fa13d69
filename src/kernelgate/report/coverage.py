"""Describe the coverage of kernels and their wrappers in words, and format it as an LCOV file."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..records.coverage import MISSED_SITE_MESSAGES, Line

# The source lines of each file.
Coverage = Mapping[str, Sequence[Line]]
# The other side of these, a mask that is true or a loop's first turn, counts as taken when the line runs.
_ONE_SIDED_KINDS = ("mask false", "second turn")


def summarise_coverage(coverage: Coverage) -> list[str]:
    """Return a sentence on how many lines and branches the cases reach, as a list that is empty without coverage."""
    reached: Counter[str] = Counter()
    missed: Counter[str] = Counter()
    for lines in coverage.values():
        for line in lines:
            reached.update(line.reached)
            missed.update(line.missed)
    reachable = reached + missed
    if not reachable:
        return []
    statements = f"{reached.pop('line', 0):,} of {reachable.pop('line', 0):,} lines"
    others = f"{reached.total():,} of {reachable.total():,} launches, branches, masks and loops"
    return [f"The cases reach {statements} and {others}; report.html shows the rest."]


def describe_uncovered(line: Line) -> str:
    """Say what no case made a source line do, such as "the mask was never false". If it never ran, say only that."""
    if "line" in line.missed:
        return MISSED_SITE_MESSAGES["line"]
    return "; ".join(MISSED_SITE_MESSAGES[kind] for kind in line.missed if kind in MISSED_SITE_MESSAGES)


def format_lcov(coverage: Coverage) -> str:
    """Format coverage as an LCOV file, with statements and launches as lines, and everything else as branches."""
    kinds = list(MISSED_SITE_MESSAGES)
    records = []
    for file, lines in coverage.items():
        records += ["TN:kernelgate", f"SF:{file}"]
        for line in lines:
            for kind in sorted({*line.reached, *line.missed}, key=kinds.index):
                hits = int(kind in line.reached)
                if kind in ("line", "launch"):
                    records.append(f"DA:{line.number},{hits}")
                else:
                    records.append(f"BRDA:{line.number},0,{kinds.index(kind)},{hits}")
                if kind in _ONE_SIDED_KINDS:  # lcov refuses a line that ran although none of its branches was taken
                    other_side = len(kinds) + kinds.index(kind)
                    records.append(f"BRDA:{line.number},0,{other_side},{int('line' in line.reached)}")
        records.append("end_of_record")
    return "".join(f"{record}\n" for record in records)

"""Coverage in words, and as an LCOV file."""

from collections.abc import Mapping, Sequence

from ..records.coverage import GAPS, Line

Coverage = Mapping[str, Sequence[Line]]


def summary(coverage: Coverage) -> list[str]:
    lines = [line for each in coverage.values() for line in each]
    reached, missed = ([what for line in lines for what in getattr(line, side)] for side in ("reached", "missed"))
    if not reached and not missed:
        return []
    ran, all_lines = reached.count("line"), (reached + missed).count("line")
    others = f"{len(reached) - ran:,} of {len(reached + missed) - all_lines:,} launches, branches, masks and loops"
    return [f"The cases reach {ran:,} of {all_lines:,} lines and {others}; report.html shows the rest."]


def gaps(line: Line) -> str:
    """Say what a line was never seen to do. That it never ran says it all."""
    return GAPS["line"] if "line" in line.missed else "; ".join(GAPS[what] for what in line.missed if what in GAPS)


def lcov(coverage: Coverage) -> str:
    """Write each statement as a line, and all else that there is to reach as a branch."""
    records = []
    for file, lines in coverage.items():
        records += ["TN:kernelgate", f"SF:{file}"]
        for line in lines:
            for what in sorted({*line.reached, *line.missed}, key=list(GAPS).index):
                hits = int(what in line.reached)
                is_a_line = what in ("line", "launch")
                records.append(
                    f"DA:{line.number},{hits}" if is_a_line else f"BRDA:{line.number},0,{list(GAPS).index(what)},{hits}"
                )
        records.append("end_of_record")
    return "".join(f"{record}\n" for record in records)

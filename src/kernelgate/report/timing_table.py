"""Build the console's table of measured cases."""

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from ..records.result import Result
from . import overview
from .formatting import (
    describe_change,
    describe_excess_work,
    describe_peers,
    format_change,
    format_value,
    metric_label,
    name_case,
)
from .terminal import safe_text, styled_verdict

_WIDTH_FOR_ALL_COLUMNS = 130
# The columns that may wrap.
_TEXT_COLUMNS = ("case", "change", "peers", "work / least")


def build_timing_table(results: Sequence[Result], width: int) -> Table:
    """Build the console's table of timings, with a row for each measured result and no empty column.

    If `width`, in characters, is small and there is a column of device time, that of wall time is left out.
    """
    is_wide = width >= _WIDTH_FOR_ALL_COLUMNS
    rows = [_timing_cells(result) for result in results]
    headers = [name for name in rows[0] if any(row[name] for row in rows)]
    if not is_wide and "device time" in headers:
        headers = [name for name in headers if name != "wall time"]

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=not is_wide)
    for name in headers:
        is_text = name in _TEXT_COLUMNS
        is_left_aligned = is_text or name == "verdict"
        table.add_column(name, justify="left" if is_left_aligned else "right", overflow="fold", no_wrap=not is_text)
    for row in rows:
        table.add_row(*(row[name] for name in headers))
    return table


def _timing_cells(result: Result) -> dict[str, Text]:
    """Return a measured case's cells in the table of timings, by column header. A cell that does not apply is empty."""
    assert result.measurement is not None
    comparison = overview.deciding_comparison(result)

    cells = {
        "verdict": styled_verdict(result.verdict),
        "case": safe_text(name_case(result)),
    }
    for name in overview.TIME_AND_MEMORY_METRICS:
        summary = overview.get_judged_summary(result, name)
        if name == "host_us" and (not comparison or comparison.metric != name):
            summary = None  # there is room for host time only where it is what was judged
        cells[metric_label(name)] = safe_text(format_value(name, summary.typical) if summary else "")
    cells["work / least"] = safe_text(", ".join(describe_excess_work(result.measurement)))
    cells["change"] = safe_text(_describe_deciding_change(result))
    cells["drift"] = safe_text(format_change(result.drift[0].ratio) if result.drift else "")
    cells["finds"] = safe_text(format_change(1 + result.smallest_slowdown) if result.smallest_slowdown else "")
    cells["peers"] = safe_text(describe_peers(result))
    return cells


def _describe_deciding_change(result: Result) -> str:
    """Return the change that gave a case its verdict, with the metric's name unless that is the case's main time."""
    comparison = overview.deciding_comparison(result)
    if not comparison:
        return ""
    if comparison is result.comparisons[0]:
        return describe_change(comparison)
    return f"{describe_change(comparison)} {metric_label(comparison.metric)}"

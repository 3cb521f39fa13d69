"""Print the output of `kernelgate history`: one case's past, with a small plot of each quantity."""

import statistics
import textwrap
from collections.abc import Sequence

from rich.console import Console

from ..records.history import CaseHistory, History, Quantity, RunPoint
from .event_commands import list_gpu_models, suggest_commands
from .events import QUANTITY_LABELS, HistoryEvent, find_events, run_label
from .formatting import format_value
from .terminal import open_console, print_unwrapped, safe_text, styled_verdict

_PLOT_ROWS = 4
_PLOT_COLUMNS = 64
_AXIS_WIDTH = 10
# One character shows a bar of 0 to 8 eighths of a row.
_BLOCKS = " ▁▂▃▄▅▆▇█"


def print_history(history: History, case_id: str) -> None:
    """Print one case's latest verdict, plots and events, for each hardware and timing method that it has run with."""
    console = open_console()
    gpu_models = list_gpu_models(history)
    for case, events in zip(history.cases, find_events(history), strict=True):
        if case.id != case_id:
            continue
        _print_heading(console, case, history.moments)
        _print_plots(console, case, history.moments)
        console.print()
        for event in events:
            console.print(safe_text(_describe_event(event, history.moments)))
            if event.message:
                console.print(safe_text(textwrap.indent(event.message, "  ")))
            for suggestion in suggest_commands(case, event, history.moments, gpu_models):
                print_unwrapped(console, f"  {suggestion.purpose}:\n  $ {suggestion.command}", "dim")
    for remark in history.remarks:
        print_unwrapped(console, remark, "dim")


def _print_heading(console: Console, case: CaseHistory, moments: Sequence[RunPoint]) -> None:
    """Print a case's name and hardware, and the date and verdict of its latest run."""
    print_unwrapped(console, f"\n{case.name}", "bold")
    last_ran = f"last ran on {moments[case.last_run].started[:10]}: "
    if case.is_removed:
        last_ran = f"removed; {last_ran}"
    console.print(
        safe_text(" · ".join(filter(None, [case.hardware, case.method, last_ran]))) + styled_verdict(case.verdict)
    )


def _print_plots(console: Console, case: CaseHistory, moments: Sequence[RunPoint]) -> None:
    """Print a caption and a bar chart over time for each quantity that was measured of a case."""
    for quantity, series in case.series.items():
        first = run_label(moments[series.moments[0]])
        last = run_label(moments[series.moments[-1]])
        caption = f"{len(series.values)} runs, {first} to {last}"
        if case.is_imported or series.moments[-1] == case.last_run:
            caption = f"{_format_quantity(quantity, series.values[-1])}; {caption}"
        console.print(safe_text(f"\n{QUANTITY_LABELS[quantity]}: {caption}"))
        for line in _draw_bar_chart(series.values, quantity):
            console.print(safe_text(line))


def _describe_event(event: HistoryEvent, moments: Sequence[RunPoint]) -> str:
    """Describe an event in a case's history, such as a slowdown, in one line with its commits and any package upgrades.

    `moments` lists the history's runs, which the event refers to by index.
    """
    before, after = (moments[index] for index in event.between)
    details = [f"{run_label(before)}..{run_label(after)}"]
    if event.kind in ("step", "broken") and after.subject:
        details.append(after.subject)
    details += event.software
    if event.is_over_limit:
        details.append("over its limit")
    if event.undone is not None:
        details.append(f"undone by {run_label(moments[event.undone])}")
    return f"{event.kind}: {event.title} ({'; '.join(details)})"


def _draw_bar_chart(values: Sequence[float], quantity: Quantity) -> list[str]:
    """Return the lines of a text bar chart. If there are too many values, each bar is the median of several."""
    count = min(len(values), _PLOT_COLUMNS)
    bars = [statistics.median(values[n * len(values) // count : (n + 1) * len(values) // count]) for n in range(count)]
    low, high = min(bars), max(bars)
    if low == high:
        return [f"{_format_quantity(quantity, low):>{_AXIS_WIDTH}} │{_BLOCKS[4] * count}"]

    heights = [1 + round((bar - low) / (high - low) * (8 * _PLOT_ROWS - 1)) for bar in bars]
    axis_labels = {_PLOT_ROWS - 1: _format_quantity(quantity, high), 0: _format_quantity(quantity, low)}
    lines = []
    for row in reversed(range(_PLOT_ROWS)):
        blocks = "".join(_BLOCKS[min(max(height - 8 * row, 0), 8)] for height in heights)
        lines.append(f"{axis_labels.get(row, ''):>{_AXIS_WIDTH}} │{blocks}")
    return lines


def _format_quantity(quantity: Quantity, value: float) -> str:
    """Format a metric's value with its unit, or a numerical error to two digits."""
    return f"{value:.2g}" if quantity == "error" else format_value(quantity, value)

"""`kernelgate history`: one case's past, with a small plot of each quantity."""

import statistics
from collections.abc import Sequence

from ..records.history import History, Quantity
from .story import LABELS, events_of, name_of
from .terminal import badge, open_console, plain
from .wording import amount

_ROWS, _COLUMNS, _LABEL_WIDTH = 4, 64, 10
_BLOCKS = " ▁▂▃▄▅▆▇█"


def print_history(history: History, case_id: str) -> None:
    console, moments = open_console(), history.moments
    for case, events in zip(history.cases, events_of(history), strict=True):
        if case.id != case_id:
            continue
        console.print(plain(f"\n{case.name}", "bold"), soft_wrap=True)
        ran = f"{'removed; ' * case.is_gone}last ran on {moments[case.last_run].started[:10]}: "
        console.print(plain(" · ".join(filter(None, [case.hardware, case.method, ran]))) + badge(case.verdict))
        for quantity, series in case.series.items():
            first, last = (name_of(moments[series.moments[end]]) for end in (0, -1))
            now = f"{_amount(quantity, series.values[-1])}; " * (series.moments[-1] == case.last_run)
            console.print(plain(f"\n{LABELS[quantity]}: {now}{len(series.values)} runs, {first} to {last}"))
            for line in _plot(series.values, quantity):
                console.print(plain(line))
        console.print()
        for event in events:
            before, after = (moments[at] for at in event.between)
            subject = after.subject if event.kind in ("step", "broken") else ""
            undone = "" if event.undone is None else f"undone by {name_of(moments[event.undone])}"
            details = "; ".join(
                filter(None, [f"{name_of(before)}..{name_of(after)}", subject, *event.software, undone])
            )
            console.print(plain(f"{event.kind}: {event.what.splitlines()[0]} ({details})"))
            if event.command:
                console.print(plain(f"  $ {event.command}", "dim"), soft_wrap=True)
    for remark in history.remarks:
        console.print(plain(remark, "dim"), soft_wrap=True)


def _plot(values: Sequence[float], quantity: Quantity) -> list[str]:
    count = min(len(values), _COLUMNS)
    columns = [
        statistics.median(values[n * len(values) // count : (n + 1) * len(values) // count]) for n in range(count)
    ]
    low, high = min(columns), max(columns)
    if low == high:
        return [f"{_amount(quantity, low):>{_LABEL_WIDTH}} │{_BLOCKS[4] * count}"]
    heights = [1 + round((value - low) / (high - low) * (8 * _ROWS - 1)) for value in columns]
    labels = {_ROWS - 1: _amount(quantity, high), 0: _amount(quantity, low)}
    rows = {row: "".join(_BLOCKS[min(max(height - 8 * row, 0), 8)] for height in heights) for row in range(_ROWS)}
    return [f"{labels.get(row, ''):>{_LABEL_WIDTH}} │{rows[row]}" for row in reversed(rows)]


def _amount(quantity: Quantity, value: float) -> str:
    return f"{value:.2g}" if quantity == "error" else amount(quantity, value)

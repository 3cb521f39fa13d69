"""Render the history site: one page with the overview, and a script for each case, loaded when the case is opened."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from ..records.history import CaseHistory, History, Series
from .events import QUANTITY_LABELS, HistoryEvent, find_events, run_label
from .html import load_template

_SPARKLINE_POINTS = 30
_MAX_EVENTS_PER_CASE = 50


def render_pages(history: History) -> Iterator[tuple[str, str]]:
    """Yield the relative path and the text of each file of the history site."""
    rows = []
    for case, events in zip(history.cases, find_events(history), strict=True):
        key = hashlib.sha256(json.dumps([case.id, case.hardware, case.method]).encode()).hexdigest()[:16]
        yield f"cases/{key}.js", _render_case_script(key, case)
        rows.append(_overview_row(key, case, events))
    moments = [vars(moment) | {"name": run_label(moment)} for moment in history.moments]
    data = {"moments": moments, "cases": rows, "labels": QUANTITY_LABELS}
    yield "index.html", load_template("site.html").render(data=data, history=history)


def _render_case_script(key: str, case: CaseHistory) -> str:
    """Return JavaScript that passes a case's values, failures and limits to the page's `showCase`.

    It is a script because a page that is opened from a disk may not fetch JSON.
    """
    outcomes = zip(case.outcomes.moments, case.outcomes.values, strict=True)
    details = {
        "series": {
            quantity: [list(series.moments), [_round_to_five_digits(value) for value in series.values]]
            for quantity, series in case.series.items()
        },
        "failures": [moment for moment, failed in outcomes if failed],
        "limits": case.limits,
    }
    return f"showCase({json.dumps(key)}, {json.dumps(details, separators=(',', ':'))});\n"


def _overview_row(key: str, case: CaseHistory, events: list[HistoryEvent]) -> dict[str, Any]:
    """Return the JSON data that the overview page holds for one case: its status, recent values and events."""
    quantity, series = next(iter(case.series.items()), (None, Series()))
    # Steps go last and the newest first, so that it is old steps that are cut off.
    events = sorted(events, key=lambda event: (event.kind == "step", -event.between[1]))
    if case.is_removed:
        verdict = "removed"
    elif case.is_imported:
        verdict = "imported"
    else:
        verdict = case.verdict
    return {
        "key": key,
        "id": case.name,
        "op": case.op,
        "gpu": f"{case.hardware} · {case.method}" if case.method else case.hardware,
        "hardware": case.hardware,
        "verdict": verdict,
        "imported": case.is_imported,
        "ran": case.last_run,
        "quantity": quantity,
        # Otherwise an older value would pass for that of the latest run.
        "is_current": bool(series.moments) and series.moments[-1] == case.last_run,
        "recent": [_round_to_five_digits(value) for value in series.values[-_SPARKLINE_POINTS:]],
        "events": [vars(event) for event in events[:_MAX_EVENTS_PER_CASE]],
    }


def _round_to_five_digits(value: float) -> float:
    """Round a value to five significant digits, which keeps the site's files small."""
    return float(f"{value:.5g}")

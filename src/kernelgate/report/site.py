"""Render the history site: one page with the overview, and a script for each case, loaded when the case is opened."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from ..records.history import CaseHistory, History, Quantity
from .event_commands import Suggestion, list_gpu_models, suggest_commands
from .event_groups import number_groups
from .events import QUANTITY_LABELS, HistoryEvent, Urgency, find_events, run_label
from .formatting import format_change
from .html import load_template

_SPARKLINE_POINTS = 30
_MAX_EVENTS_PER_CASE = 50


def render_pages(history: History) -> Iterator[tuple[str, str]]:
    """Yield the relative path and the text of each file of the history site."""
    events_by_case = find_events(history)
    gpu_models = list_gpu_models(history)
    rows = []
    for case, events, groups in zip(history.cases, events_by_case, number_groups(history, events_by_case), strict=True):
        key = hashlib.sha256(json.dumps([case.id, case.hardware, case.method]).encode()).hexdigest()[:16]
        yield f"cases/{key}.js", _render_case_script(key, case)
        listed = [
            _event_data(event, group, suggest_commands(case, event, history.moments, gpu_models))
            for event, group in zip(events[:_MAX_EVENTS_PER_CASE], groups, strict=False)
        ]
        rows.append(_overview_row(key, case) | {"events": listed, "unlisted_events": len(events) - len(listed)})
    moments = [vars(moment) | {"name": run_label(moment)} for moment in history.moments]
    data = {"moments": moments, "cases": rows, "labels": QUANTITY_LABELS}
    yield "index.html", load_template("site.html").render(data=data, history=history)


def _render_case_script(key: str, case: CaseHistory) -> str:
    """Return JavaScript that passes a case's values, failures and limits to the page's `showCase`.

    It is a script because a page that is opened from a disk may not fetch JSON.
    """
    outcomes = zip(case.outcomes.moments, case.outcomes.values, strict=True)
    regressed = {run for runs in case.regressed_runs.values() for run in runs}
    details = {
        "series": {
            quantity: [list(series.moments), [_round_to_five_digits(value) for value in series.values]]
            for quantity, series in case.series.items()
        },
        "failures": [moment for moment, failed in outcomes if failed and moment not in regressed],
        "regressions": case.regressed_runs,
        "limits": case.limits,
    }
    return f"showCase({json.dumps(key)}, {json.dumps(details, separators=(',', ':'))});\n"


def _overview_row(key: str, case: CaseHistory) -> dict[str, Any]:
    """Return the JSON data that the overview page holds for one case: its status and its recent values."""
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
        "is_only_tried": case.is_only_tried,
        "is_over_limit": bool(case.regressions) or case.verdict == "regressed",
        "is_judged": bool(case.outcomes.moments),
        "figures": [_figure_data(case, quantity) for quantity in _choose_shown_quantities(case)],
    }


def _choose_shown_quantities(case: CaseHistory) -> list[Quantity]:
    """Return the metrics whose latest values the history site's overview table shows for a case.

    Other tools measure each metric in a run of its own, so a case imported from one shows them all. Any other shows its
    main one, and only if its latest run measured it, since an older value would pass for that run's.
    """
    quantities = [quantity for quantity in QUANTITY_LABELS if quantity in case.series]
    if case.is_imported:
        return quantities
    return [quantity for quantity in quantities[:1] if case.series[quantity].moments[-1] == case.last_run]


def _figure_data(case: CaseHistory, quantity: Quantity) -> dict[str, Any]:
    """Return the JSON data of one quantity of a case: its recent values, and the run that measured the last of them."""
    series = case.series[quantity]
    recent = [_round_to_five_digits(value) for value in series.values[-_SPARKLINE_POINTS:]]
    return {"quantity": quantity, "run": series.moments[-1], "recent": recent}


def _event_data(event: HistoryEvent, group: int, suggestions: list[Suggestion]) -> dict[str, Any]:
    """Return the JSON data from which the history site shows one event, such as a failure or a slowdown.

    `group` is a number shared by events with one likely cause, and `suggestions` are commands to investigate it. The
    page shows `title`, `change` and `message`, and decides by the rest.
    """
    return {
        "kind": event.kind,
        "group": group,
        "urgency": event.urgency.value,
        "size": event.size,
        "is_unusual_use": event.urgency is Urgency.WRONG_IN_UNUSUAL_USE,
        "title": event.title,
        "change": format_change(event.ratio),
        "message": event.message,
        "between": event.between,
        "quantity": event.quantity,
        "ratio": event.ratio,
        "is_over_limit": event.is_over_limit,
        "undone": event.undone,
        "undoes": event.undoes,
        "software": event.software,
        "suggestions": [vars(suggestion) for suggestion in suggestions],
    }


def _round_to_five_digits(value: float) -> float:
    """Round a value to five significant digits, which keeps the site's files small."""
    return float(f"{value:.5g}")

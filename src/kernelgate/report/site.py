"""The history site: one page with the overview, and a script for each case that is loaded when the case is opened."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from ..records.history import CaseHistory, History, Series
from .html import template
from .story import LABELS, Event, events_of, name_of

_SPARK_POINTS = 30
_MOST_EVENTS_A_CASE = 50


def pages(history: History) -> Iterator[tuple[str, str]]:
    """Yield each file's path and text. Cases are scripts, since a page opened from a disk may not fetch JSON."""
    rows = []
    for case, events in zip(history.cases, events_of(history), strict=True):
        key = hashlib.sha256(json.dumps([case.id, case.hardware, case.method]).encode()).hexdigest()[:16]
        series = {name: [list(it.moments), [_short(value) for value in it.values]] for name, it in case.series.items()}
        failures = [at for at, failed in zip(case.outcomes.moments, case.outcomes.values, strict=True) if failed]
        details = json.dumps({"series": series, "failures": failures, "limits": case.limits}, separators=(",", ":"))
        yield f"cases/{key}.js", f"showCase({json.dumps(key)}, {details});\n"
        rows.append(_row(key, case, events))
    data = {"moments": [vars(it) | {"name": name_of(it)} for it in history.moments], "cases": rows, "labels": LABELS}
    yield "index.html", template("site.html").render(data=data, history=history)


def _row(key: str, case: CaseHistory, events: list[Event]) -> dict[str, Any]:
    quantity, series = next(iter(case.series.items()), (None, Series()))
    events = sorted(events, key=lambda it: (it.kind == "step", -it.between[1]))
    return {
        "key": key,
        "id": case.name,
        "op": case.op,
        "gpu": f"{case.hardware} · {case.method}" if case.method else case.hardware,
        "hardware": case.hardware,
        "verdict": "removed" if case.is_gone else "imported" if case.is_imported else case.verdict,
        "imported": case.is_imported,
        "ran": case.last_run,
        "quantity": quantity,
        # Otherwise an older value would pass for that of the latest run.
        "is_current": bool(series.moments) and series.moments[-1] == case.last_run,
        "recent": [_short(value) for value in series.values[-_SPARK_POINTS:]],
        "events": [vars(event) for event in events[:_MOST_EVENTS_A_CASE]],
    }


def _short(value: float) -> float:
    return float(f"{value:.5g}")

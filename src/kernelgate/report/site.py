"""The history site: one page with the overview, and a script for each case that is loaded when the case is opened."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from ..records.history import CaseHistory, History
from .html import template
from .story import LABELS, events_of, name_of

_SPARK_POINTS = 30
_MOST_EVENTS_A_CASE = 50


def pages(history: History) -> Iterator[tuple[str, str]]:
    """Yield each file's path and text. Cases are scripts, since a page opened from a disk may not fetch JSON."""
    rows = []
    for case in history.cases:
        key = hashlib.sha256(json.dumps([case.id, case.hardware, case.method]).encode()).hexdigest()[:16]
        series = {name: [list(it.moments), [_short(value) for value in it.values]] for name, it in case.series.items()}
        failures = [at for at, failed in zip(case.outcomes.moments, case.outcomes.values, strict=True) if failed]
        details = json.dumps({"series": series, "failures": failures}, separators=(",", ":"))
        yield f"cases/{key}.js", f"showCase({json.dumps(key)}, {details});\n"
        rows.append(_row(key, case, history))
    moments = [{"name": name_of(it), "started": it.started, "subject": it.subject} for it in history.moments]
    data = {"moments": moments, "cases": rows, "labels": LABELS}
    yield "index.html", template("site.html").render(data=data, history=history)


def _row(key: str, case: CaseHistory, history: History) -> dict[str, Any]:
    quantity = next(iter(case.series), None)
    events = sorted(events_of(case, history.moments), key=lambda it: (it.kind == "step", -it.between[1]))
    return {
        "key": key,
        "id": case.id,
        "op": case.op,
        "gpu": f"{case.hardware} · {case.method}" if case.method else case.hardware,
        "hardware": case.hardware,
        "verdict": case.verdict,
        "quantity": quantity,
        "recent": [_short(value) for value in case.series[quantity].values[-_SPARK_POINTS:]] if quantity else [],
        "events": [vars(event) for event in events[:_MOST_EVENTS_A_CASE]],
    }


def _short(value: float) -> float:
    return float(f"{value:.5g}")

"""Writes runs as one CSV table, with a row for each case, provider and metric."""

import json
from collections.abc import Iterable, Iterator

from ...records.result import Result
from ...records.run import Run
from .spreadsheet import write_rows

_COLUMNS = (
    *("started", "commit", "subject", "hardware", "method", "id", "op", "mode", "params", "verdict"),
    *("provider", "metric", "p20", "p50", "p80", "message"),
)


def write(runs: Iterable[Run]) -> str:
    """Return runs as the text of one CSV table."""
    return write_rows(_COLUMNS, (row for run in runs for row in _make_rows(run)))


def _make_rows(run: Run) -> Iterator[list[object]]:
    """Yield a run's CSV rows. A case without a measurement gets one row with empty figures."""
    for result in run.results:
        start = [run.started, run.commit, run.subject, run.environment.hardware, run.environment.method]
        case: list[object] = [*start, result.id, result.op, result.mode, json.dumps(result.params), result.verdict]
        for figures in _list_figures(result) or [["kernel", None, None, None, None]]:
            yield [*case, *figures, result.message]


def _list_figures(result: Result) -> list[list[object]]:
    """Return a CSV row [implementation, metric, p20, p50, p80] for each metric that a result measured.

    The implementation is "kernel", or the name of another that was timed for comparison.
    """
    measurements = [("kernel", result.measurement), *((name, peer.measurement) for name, peer in result.peers.items())]
    figures: list[list[object]] = []
    for provider, measurement in measurements:
        if measurement:
            for metric, summary in measurement.metrics.items():
                figures.append([provider, metric, summary.p20, summary.p50, summary.p80])
    return figures

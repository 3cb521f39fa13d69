"""Runs as one table: a row for each case and metric."""

import json
from collections.abc import Iterable, Iterator

from ...records.run import Run
from .spreadsheet import write_rows

_COLUMNS = (
    *("started", "commit", "subject", "hardware", "method", "id", "op", "mode", "params", "verdict"),
    *("provider", "metric", "p20", "p50", "p80", "message"),
)


def write(runs: Iterable[Run]) -> str:
    return write_rows(_COLUMNS, (row for run in runs for row in _rows(run)))


def _rows(run: Run) -> Iterator[list[object]]:
    for result in run.results:
        start = [run.started, run.commit, run.subject, run.environment.hardware, run.environment.method]
        case: list[object] = [*start, result.id, result.op, result.mode, json.dumps(result.params), result.verdict]
        measured = [("kernel", result.measurement), *((name, peer.measurement) for name, peer in result.peers.items())]
        figures: list[list[object]] = [
            [name, metric, it.p20, it.p50, it.p80]
            for name, measurement in measured
            if measurement
            for metric, it in measurement.metrics.items()
        ]
        for row in figures or [["kernel", None, None, None, None]]:
            yield [*case, *row, result.message]

"""Records what each worker did, and when, for the report's timeline."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from ..records.run import Span

# Spans of one activity that follow this closely are merged, which keeps a large run's timeline small.
_MERGE_WITHIN_SECONDS = 0.25


class Timeline:
    """The spans of time that each worker spent on an activity, in seconds since the timeline was made."""

    def __init__(self) -> None:
        self._origin = time.monotonic()
        self._spans_by_worker: defaultdict[str, list[Span]] = defaultdict(list)

    @property
    def spans(self) -> list[Span]:
        """The recorded periods of all workers so far, each with its worker, activity, operator, start and end."""
        return [span for spans in list(self._spans_by_worker.values()) for span in spans]

    @contextmanager
    def record_span(self, worker: str, activity: str, op: str = "") -> Iterator[None]:
        """Record the block's duration as a span in which a worker did `activity` for the operator `op`."""
        start = self._elapsed_seconds()
        try:
            yield
        finally:
            self._add_span(Span(worker, activity, op, start, self._elapsed_seconds()))

    def _add_span(self, span: Span) -> None:
        """Append a span to its worker's, or extend the worker's last span if the new one only continues it."""
        spans = self._spans_by_worker[span.worker]
        is_same_work = bool(spans) and (spans[-1].activity, spans[-1].op) == (span.activity, span.op)
        if is_same_work and span.start - spans[-1].end < _MERGE_WITHIN_SECONDS:
            spans[-1] = replace(spans[-1], end=span.end)
        else:
            spans.append(span)

    def _elapsed_seconds(self) -> float:
        """Return the seconds since the timeline was made, rounded to hundredths."""
        return round(time.monotonic() - self._origin, 2)

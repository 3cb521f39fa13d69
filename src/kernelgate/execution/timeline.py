"""What each worker did, and when."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from ..records.run import Span

# Like tasks that follow this closely become one span, which keeps a large run's timeline small.
_JOINED_WITHIN_SECONDS = 0.25


class Timeline:
    def __init__(self) -> None:
        self._origin = time.monotonic()
        self._spans: defaultdict[str, list[Span]] = defaultdict(list)

    @property
    def spans(self) -> list[Span]:
        return [span for spans in list(self._spans.values()) for span in spans]

    @contextmanager
    def noting(self, worker: str, activity: str, op: str = "") -> Iterator[None]:
        start = self._now()
        try:
            yield
        finally:
            spans = self._spans[worker]
            if (
                spans
                and (spans[-1].activity, spans[-1].op) == (activity, op)
                and start - spans[-1].end < _JOINED_WITHIN_SECONDS
            ):
                spans[-1] = replace(spans[-1], end=self._now())
            else:
                spans.append(Span(worker, activity, op, start, self._now()))

    def _now(self) -> float:
        return round(time.monotonic() - self._origin, 2)

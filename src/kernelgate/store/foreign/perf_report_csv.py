"""The CSV of `triton.testing.perf_report`: a row for each size, and a column for each line of the plot."""

import datetime
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...records.measurement import Summary
from ...records.metrics import MetricName
from .points import Occasion, Point
from .spreadsheet import BadContent, is_missing, number_reader, read_table

# The unit is the plot's y label, which may have brackets of its own.
_LINE = re.compile(r"(?P<name>.+?)\s*\((?P<label>(?:[^()]|\([^()]*\))*)\)")
# A gap, or what a spreadsheet shows for a formula that failed or a column that is too narrow.
_NO_SIZE = re.compile(r"|nan|n/a|#.{0,20}|err:\d+", re.IGNORECASE)
_AMOUNTS: dict[str, tuple[MetricName, float]] = {
    **dict.fromkeys(("us", "µs", "μs", "microseconds"), ("wall_us", 1)),
    **dict.fromkeys(("ms", "milliseconds"), ("wall_us", 1e3)),
    **dict.fromkeys(("s", "sec", "seconds"), ("wall_us", 1e6)),
    **dict.fromkeys(("mb", "mib"), ("peak_bytes", 1 << 20)),
    **dict.fromkeys(("gb", "gib"), ("peak_bytes", 1 << 30)),
}
# A rate is kept as the time that this much work takes, so that more is worse, as for every other figure.
_RATES = {
    **dict.fromkeys(("gb/s", "gbps"), "GB"),
    **dict.fromkeys(("tb/s", "tbps"), "TB"),
    **dict.fromkeys(("gflops", "gflop/s", "gflops/s"), "GFLOP"),
    **dict.fromkeys(("tflops", "tflop/s", "tflops/s"), "TFLOP"),
}


@dataclass(frozen=True)
class Missing:
    """What such a file does not say, as the user gave it."""

    hardware: str | None = None
    date: datetime.datetime | None = None
    unit: str | None = None


def read(text: str, plot: str, given: Missing) -> Iterator[Point | None]:
    """Yield a point for each size and line, or None where it has no result."""
    header, rows = read_table(text)
    if not (given.hardware and given.date):
        raise BadContent("as perf_report's CSV, it names no GPU and no date; give them with --gpu and --date")
    first_line = _first_line(header, [cells for _, cells in rows])
    number = number_reader(cell for _, cells in rows for cell in cells[first_line:])
    occasion = Occasion(given.date, given.hardware, "perf-report-csv", ())
    for column, heading in list(enumerate(header))[first_line:]:
        name, unit = _name_and_unit(heading, given.unit)
        metric, scale = _AMOUNTS.get(unit, ("wall_us", 1e6))
        for line, cells in rows:
            for key, cell in zip(header[:first_line], cells, strict=False):
                if _NO_SIZE.fullmatch(cell):
                    raise BadContent(f"line {line}: {key} is {repr(cell) if cell else 'empty'}, which is no size")
            try:
                figure = 0 if is_missing(cells[column]) else number(cells[column])
            except ValueError:
                raise BadContent(
                    f"line {line}: {heading}: expected a number that is not negative, got {cells[column]!r:.80}"
                ) from None
            if not figure:  # benchmarks give 0 for a line that cannot run
                yield None
                continue
            params = {key: _size(cell, number) for key, cell in zip(header[:first_line], cells, strict=False)}
            params |= {"provider": name} | ({"per": _RATES[unit]} if unit in _RATES else {})
            value = round(scale / figure if unit in _RATES else scale * figure, 3)
            yield Point(occasion, plot, params, None, header[0], metric, Summary(value, value, value, value))


def _first_line(header: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
    """Find where the sizes end. Without labels, that is at the first column with a fraction or a gap."""

    def has_figures(column: int) -> bool:
        return any(
            is_missing(it[column]) or re.fullmatch(r"[\d\s.,]*[.,]0*[1-9]\d*(e.*)?", it[column], re.I) for it in rows
        )

    columns = range(1, len(header))
    labelled = (column for column in columns if _LINE.fullmatch(header[column]))
    last = _LINE.fullmatch(header[-1])
    is_labelled = last and (not last["label"] or _unit_in(last["label"]))
    return next(itertools.chain(labelled if is_labelled else (), filter(has_figures, columns)), len(header) - 1)


def _name_and_unit(heading: str, given: str | None) -> tuple[str, str]:
    match = _LINE.fullmatch(heading)
    own = _unit_in(match["label"]) if match else None
    if not (unit := own or _unit_in(given or "")):
        known = "s, ms, us, MB, GB, GB/s, TB/s, GFLOPS or TFLOPS"
        raise BadContent(f"the column {heading!r:.80} names no known unit; give --unit, as {known}")
    return match["name"] if match and (own or not match["label"]) else heading, unit


def _unit_in(label: str) -> str | None:
    words = re.findall(r"[\w/]+", label.lower())
    return next((word for word in reversed(words) if word in _AMOUNTS or word in _RATES), None)


def _size(cell: str, number: Callable[[str], float]) -> object:
    try:
        return int(size) if (size := number(cell)).is_integer() and size < 2**63 else size
    except ValueError:
        return {"true": True, "false": False}.get(cell.lower(), cell.removeprefix("torch."))

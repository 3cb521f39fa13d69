"""Reads the CSV of `triton.testing.perf_report`: a row for each size, and a column for each line of the plot."""

import datetime
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...records.case import Params
from ...records.measurement import Summary
from ...records.metrics import MetricName
from .points import Point, RunInfo, int_if_whole
from .spreadsheet import BadContent, is_missing, make_number_parser, read_table

# A line's name and, in brackets, the plot's y label. That holds the unit, and may have brackets of its own.
_LABELLED_HEADING = re.compile(r"(?P<name>.+?)\s*\((?P<label>(?:[^()]|\([^()]*\))*)\)")
# A number with a fractional part that is not zero.
_FRACTION = re.compile(r"[\d\s.,]*[.,]0*[1-9]\d*(e.*)?", re.IGNORECASE)
# A gap, or what a spreadsheet shows for a formula that failed or a column that is too narrow.
_NO_SIZE = re.compile(r"|nan|n/a|#.{0,20}|err:\d+", re.IGNORECASE)
# By unit: kernelgate's metric, and the factor to that metric's unit.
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
class UserMetadata:
    """The GPU, date and unit that the user supplies, since a `perf_report` file does not name them."""

    hardware: str | None = None
    date: datetime.datetime | None = None
    unit: str | None = None


def read(text: str, plot: str, given: UserMetadata) -> Iterator[Point | None]:
    """Parse the CSV of the plot named `plot`, and yield a point for each size and line, or None if it has no result."""
    header, rows = read_table(text)
    if not (given.hardware and given.date):
        raise BadContent("as perf_report's CSV, it names no GPU and no date; give them with --gpu and --date")
    size_count = _count_size_columns(header, [cells for _, cells in rows])
    parse_number = make_number_parser(cell for _, cells in rows for cell in cells[size_count:])
    run_info = RunInfo(given.date, given.hardware, "perf-report-csv", versions=())
    for column in range(size_count, len(header)):
        provider, unit = _parse_heading(header[column], given.unit)
        for line, cells in rows:
            params = _parse_sizes(header[:size_count], cells, parse_number, line)
            try:
                figure = 0 if is_missing(cells[column]) else parse_number(cells[column])
            except ValueError:
                problem = f"expected a number that is not negative, got {cells[column]!r:.80}"
                raise BadContent(f"line {line}: {header[column]}: {problem}") from None
            if not figure:  # benchmarks give 0 for a line that cannot run
                yield None
                continue
            params["provider"] = provider
            if unit in _RATES:
                params["per"] = _RATES[unit]
                metric, value = "wall_us", 1e6 / figure
            else:
                metric, scale = _AMOUNTS[unit]
                value = scale * figure
            yield Point(run_info, plot, params, None, header[0], metric, Summary.exactly(value))


def _count_size_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
    """Return how many columns on the left hold sizes, and not results. The first holds sizes, and the last results.

    The results begin at the first heading with a label in brackets, if the last heading has a unit or nothing there.
    Otherwise they begin at the first column with a fraction or a gap.
    """
    columns = range(1, len(header))
    last = _LABELLED_HEADING.fullmatch(header[-1])
    if last and (not last["label"] or _find_unit(last["label"])):
        return next(column for column in columns if _LABELLED_HEADING.fullmatch(header[column]))
    for column in columns:
        if any(is_missing(cells[column]) or _FRACTION.fullmatch(cells[column]) for cells in rows):
            return column
    return len(header) - 1


def _parse_heading(heading: str, given_unit: str | None) -> tuple[str, str]:
    """Split a heading such as `Triton (ms)` into the provider's name and the unit, which defaults to `given_unit`."""
    match = _LABELLED_HEADING.fullmatch(heading)
    if match and (own_unit := _find_unit(match["label"])):
        return match["name"], own_unit
    unit = _find_unit(given_unit or "")
    if not unit:
        known = "s, ms, us, MB, GB, GB/s, TB/s, GFLOPS or TFLOPS"
        raise BadContent(f"the column {heading!r:.80} names no known unit; give --unit, as {known}")
    if match and not match["label"]:
        return match["name"], unit
    return heading, unit


def _find_unit(label: str) -> str | None:
    """Return the last word of an axis label that is a known unit, in lower case, or None."""
    words = re.findall(r"[\w/]+", label.lower())
    return next((word for word in reversed(words) if word in _AMOUNTS or word in _RATES), None)


def _parse_sizes(names: Sequence[str], cells: Sequence[str], parse_number: Callable[[str], float], line: int) -> Params:
    """Parse a row's first cells into a number, boolean or string for each name. Raise BadContent for a gap."""
    params: Params = {}
    for name, cell in zip(names, cells, strict=False):
        if _NO_SIZE.fullmatch(cell):
            raise BadContent(f"line {line}: {name} is {repr(cell) if cell else 'empty'}, which is no size")
        try:
            params[name] = int_if_whole(parse_number(cell))
        except ValueError:
            params[name] = {"true": True, "false": False}.get(cell.lower(), cell.removeprefix("torch."))
    return params

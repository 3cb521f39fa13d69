"""Reads and writes Liger-Kernel's benchmark CSV, which has one row for each size, provider and metric."""

import contextlib
import datetime
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, get_args

from ...records.case import Mode, is_dtype_key
from ...records.measurement import Summary
from ...records.metrics import MetricName
from ...records.result import Result
from ...records.run import Run
from .points import Point, RunInfo, int_if_whole
from .spreadsheet import (
    BadContent,
    DateOrder,
    has_any_column,
    is_missing,
    make_number_parser,
    make_time_parser,
    read_rows,
    write_rows,
)

T = TypeVar("T")

_PERCENTILES = ("y_value_50", "y_value_20", "y_value_80")
_COLUMNS = (
    *("kernel_name", "kernel_provider", "kernel_operation_mode", "metric_name", "metric_unit"),
    *("x_name", "x_label", "x_value", *_PERCENTILES, "extra_benchmark_config_str", "gpu_name", "timestamp"),
    "liger_version",
)
_MAY_BE_EMPTY = ("x_label", "kernel_operation_mode", "extra_benchmark_config_str", "liger_version", *_PERCENTILES[1:])
# By Liger's metric and unit: kernelgate's metric, and the factor to its unit. Liger's MB are MiB.
_UNITS: dict[tuple[str, str], tuple[MetricName, float]] = {
    ("speed", "ms"): ("wall_us", 1000),
    ("memory", "mb"): ("peak_bytes", 1 << 20),
}


def is_liger_csv(text: str) -> bool:
    """Return whether a text is meant as Liger-Kernel's CSV, because its header has any of that format's columns."""
    return has_any_column(text, _COLUMNS)


def read(text: str, date_order: DateOrder | None) -> Iterator[Point | None]:
    """Parse Liger-Kernel's CSV, and yield each row's measurement, or None for a row without a result."""
    rows = read_rows(text, _COLUMNS)
    parse_number = make_number_parser(row[name] for _, row in rows for name in _PERCENTILES)
    parse_time = make_time_parser((row["timestamp"] for _, row in rows), date_order)
    for line, row in rows:
        if all(is_missing(row[name]) for name in _PERCENTILES):
            yield None
            continue
        try:
            yield _parse_row(row, parse_number, parse_time)
        except BadContent as error:
            raise BadContent(f"line {line}: {error}") from None


def _parse_row(
    row: dict[str, str], parse_number: Callable[[str], float], parse_time: Callable[[str], datetime.datetime]
) -> Point:
    """Convert one row of Liger's CSV to a figure in kernelgate's units. Raise BadContent for a bad or empty cell."""
    for name in _COLUMNS:
        if not row[name] and name not in _MAY_BE_EMPTY:
            raise BadContent(f"{name} is empty")
    unit = (row["metric_name"].lower(), row["metric_unit"].lower())
    if unit not in _UNITS:
        raise BadContent(f"expected speed in ms or memory in MB, got {row['metric_name']!r} in {row['metric_unit']!r}")
    metric, scale = _UNITS[unit]
    value = _parse_percentiles(row, parse_number, scale)
    x_value: str | float = row["x_value"]
    with contextlib.suppress(ValueError):
        x_value = int_if_whole(parse_number(row["x_value"]))
    params = _parse_cell(row, "extra_benchmark_config_str", _parse_config, "a JSON object")
    params |= {row["x_name"]: x_value, "provider": row["kernel_provider"]}
    mode = row["kernel_operation_mode"].lower()
    if mode not in get_args(Mode):
        params["mode"] = mode
    started = _parse_cell(row, "timestamp", parse_time, "a date and time")
    run_info = RunInfo(started, row["gpu_name"], "liger-csv", versions=(("liger", row["liger_version"]),))
    return Point(run_info, row["kernel_name"], params, mode, row["x_name"], metric, value)


def _parse_percentiles(row: dict[str, str], parse_number: Callable[[str], float], scale: float) -> Summary:
    """Return a row's three percentiles, multiplied by `scale`. The median replaces a percentile that is missing."""
    values = []
    for name in _PERCENTILES:
        column = "y_value_50" if is_missing(row[name]) else name
        values.append(round(_parse_cell(row, column, parse_number, "a number that is not negative") * scale, 3))
    p50, p20, p80 = values
    return Summary(p20, p50, p80, typical=p50)


def _parse_cell(row: dict[str, str], column: str, parse: Callable[[str], T], expected: str) -> T:
    """Parse one cell of a row. If that fails, raise BadContent with the column, what was `expected`, and the value."""
    try:
        return parse(row[column])
    except (ValueError, OverflowError, RecursionError):
        raise BadContent(f"{column}: expected {expected}, got {row[column]!r:.80}") from None


def _parse_config(text: str) -> dict[str, Any]:
    """Parse the JSON object of a row's further parameters, and remove the `torch.` prefix from its dtypes."""
    params = json.loads(text or "{}", parse_constant=str)
    if not isinstance(params, dict):
        raise ValueError(text)
    for key, value in params.items():
        if is_dtype_key(key) and isinstance(value, str):
            params[key] = value.removeprefix("torch.")
    return params


def write(runs: Iterable[Run]) -> str:
    """Return the times and the peak memory of runs as the text of a Liger-Kernel benchmark CSV."""
    rows = []
    for run in runs:
        for result in run.results:
            rows += _make_rows(run, result)
    return write_rows(_COLUMNS, rows)


def _make_rows(run: Run, result: Result) -> list[list[object]]:
    """Return the CSV rows of one result: one for speed and one for memory, for the kernel and for each peer."""
    params = dict(result.params)
    mode: str | None = result.mode
    own_provider = "kernelgate"
    if run.environment.method == "liger-csv":  # the import kept these columns among the parameters
        own_provider = params.pop("provider")
        mode = mode or params.pop("mode")
    axis = result.axis or "none"
    x_value = params.pop(result.axis or "", 0)
    config = json.dumps({key: f"torch.{value}" if is_dtype_key(key) else value for key, value in params.items()})
    timestamp = run.started.replace("T", " ").removesuffix("Z")
    last_columns = [config, run.environment.hardware, timestamp, run.environment.versions.get("liger", "")]
    measurements = {own_provider: result.measurement} | {name: peer.measurement for name, peer in result.peers.items()}
    rows = []
    for provider, measurement in measurements.items():
        if measurement is None:
            continue
        for (metric_name, unit), (metric, scale) in _UNITS.items():
            if metric == "wall_us" and "device_us" in measurement.metrics:
                metric = "device_us"
            if summary := measurement.metrics.get(metric):
                point = [result.op, provider, mode or "", metric_name, unit.replace("mb", "MB"), axis, axis, x_value]
                figures = [value / scale for value in (summary.p50, summary.p20, summary.p80)]
                rows.append([*point, *figures, *last_columns])
    return rows

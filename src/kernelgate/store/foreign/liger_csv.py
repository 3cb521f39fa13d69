"""Liger-Kernel's benchmark CSV: one row for each point, provider and metric."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, get_args

from ...records.case import Mode, is_dtype_key
from ...records.measurement import Summary
from ...records.metrics import MetricName
from ...records.run import Run
from .points import Occasion, Point
from .spreadsheet import BadContent, DateOrder, is_missing, names_any, number_reader, read_rows, time_reader, write_rows

T = TypeVar("T")

_PERCENTILES = ("y_value_50", "y_value_20", "y_value_80")
_COLUMNS = (
    *("kernel_name", "kernel_provider", "kernel_operation_mode", "metric_name", "metric_unit"),
    *("x_name", "x_label", "x_value", *_PERCENTILES, "extra_benchmark_config_str", "gpu_name", "timestamp"),
    "liger_version",
)
_MAY_BE_EMPTY = ("x_label", "kernel_operation_mode", "extra_benchmark_config_str", "liger_version", *_PERCENTILES[1:])
# Its MB are MiB.
_UNITS: dict[tuple[str, str], tuple[MetricName, float]] = {
    ("speed", "ms"): ("wall_us", 1000),
    ("memory", "mb"): ("peak_bytes", 1 << 20),
}


def is_meant(text: str) -> bool:
    return names_any(text, _COLUMNS)


def read(text: str, date_order: DateOrder | None) -> Iterator[Point | None]:
    """Yield each row's point, or None for a row without a result."""
    rows = read_rows(text, _COLUMNS)
    number = number_reader(row[name] for _, row in rows for name in _PERCENTILES)
    time = time_reader((row["timestamp"] for _, row in rows), date_order)
    for line, row in rows:
        try:
            yield None if all(is_missing(row[name]) for name in _PERCENTILES) else _point(row, number, time)
        except BadContent as error:
            raise BadContent(f"line {line}: {error}") from None


def _point(row: dict[str, str], number: Callable[[str], float], time: Callable[[str], Any]) -> Point:
    def cell(name: str, convert: Callable[[str], T], expected: str) -> T:
        try:
            return convert(row[name])
        except (ValueError, OverflowError, RecursionError):
            raise BadContent(f"{name}: expected {expected}, got {row[name]!r:.80}") from None

    for name in _COLUMNS:
        if not row[name] and name not in _MAY_BE_EMPTY:
            raise BadContent(f"{name} is empty")
    if not (unit := _UNITS.get((row["metric_name"].lower(), row["metric_unit"].lower()))):
        raise BadContent(f"expected speed in ms or memory in MB, got {row['metric_name']!r} in {row['metric_unit']!r}")
    p50, p20, p80 = (
        round(
            cell(_PERCENTILES[0] if is_missing(row[name]) else name, number, "a number that is not negative") * unit[1],
            3,
        )
        for name in _PERCENTILES
    )
    x: str | float = row["x_value"]
    with contextlib.suppress(ValueError):
        x = int(size) if (size := number(row["x_value"])).is_integer() and size < 2**63 else size
    params = cell("extra_benchmark_config_str", _configuration, "a JSON object")
    params |= {row["x_name"]: x, "provider": row["kernel_provider"]}
    if (mode := row["kernel_operation_mode"].lower()) not in get_args(Mode):
        params["mode"] = mode
    versions = (("liger", row["liger_version"]),)
    occasion = Occasion(cell("timestamp", time, "a date and time"), row["gpu_name"], "liger-csv", versions)
    return Point(occasion, row["kernel_name"], params, mode, row["x_name"], unit[0], Summary(p20, p50, p80, p50))


def _configuration(text: str) -> dict[str, Any]:
    values = json.loads(text or "{}", parse_constant=str)
    if not isinstance(values, dict):
        raise ValueError(text)
    return {
        key: it.removeprefix("torch.") if isinstance(it, str) and is_dtype_key(key) else it
        for key, it in values.items()
    }


def write(runs: Iterable[Run]) -> str:
    return write_rows(_COLUMNS, (row for run in runs for row in _rows(run)))


def _rows(run: Run) -> Iterator[list[object]]:
    when = run.started.replace("T", " ").removesuffix("Z")
    for result in run.results:
        params = dict(result.params)
        is_imported = run.environment.method == "liger-csv"
        provider = params.pop("provider") if is_imported else "kernelgate"
        mode = result.mode or (params.pop("mode") if is_imported else "")
        axis, x = result.axis or "none", params.pop(result.axis or "", 0)
        rest = {key: f"torch.{value}" if is_dtype_key(key) else value for key, value in params.items()}
        providers = {provider: result.measurement} | {name: peer.measurement for name, peer in result.peers.items()}
        for name, measurement in providers.items():
            for (metric_name, unit), (metric, scale) in _UNITS.items():
                metrics = measurement.metrics if measurement else {}
                if it := metrics.get("device_us" if metric == "wall_us" and "device_us" in metrics else metric):
                    point = [result.op, name, mode, metric_name, unit.replace("mb", "MB"), axis, axis, x]
                    figures = [value / scale for value in (it.p50, it.p20, it.p80)]
                    version = run.environment.versions.get("liger", "")
                    yield [*point, *figures, json.dumps(rest), run.environment.hardware, when, version]

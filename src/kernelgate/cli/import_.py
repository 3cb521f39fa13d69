"""Add the CSV of Liger-Kernel or of triton.testing.perf_report, or pytest-benchmark's JSON, to the store."""

import argparse
import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UsageError
from .options import add_store_option, store_of

if TYPE_CHECKING:
    from ..store.foreign.points import Point
    from ..store.foreign.spreadsheet import DateOrder

_LARGEST_FILE = 256 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--dates", choices=["dmy", "mdy"], help="where a date such as 03/04/2025 could be either")
    group = parser.add_argument_group("what perf_report's CSV does not say")
    group.add_argument("--gpu", "--hardware", metavar="NAME", help="the GPU that it was measured on")
    group.add_argument("--date", help="when, such as 2026-03-31 or '2026-03-31 14:00'; in UTC unless it has a zone")
    group.add_argument("--unit", help="of the columns whose headings have none, such as ms or TFLOPS")
    add_store_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..records.run import Run
    from ..report.wording import counted
    from ..store import files, history, runs
    from ..store.foreign.points import as_runs, keys_of

    store = store_of(arguments)
    # Every file is read before anything is written, so a mistake in one leaves the store as it was.
    read = [point for path in arguments.files for point in _read(path, arguments)]
    points = [point for point in read if point]
    earlier = history.readable(files.listing(store, "*-import-*.json"), Run, remarks=[])
    known = {key for _, run in earlier for key in keys_of(run)}
    unique: dict[tuple[str, ...], Point] = {}
    for point in points:
        if unique.setdefault(point.key, point).value != point.value:
            raise UsageError(
                f"{point.id} has two different figures for {point.occasion.stamp}; if a spreadsheet dropped the "
                "timestamps' seconds, save them in full"
            )
    new = [point for key, point in unique.items() if key not in known]
    for imported in as_runs(new):
        runs.add_to_history(store, imported)
    print(f"Added {len(new):,} figures; {len(points) - len(new):,} were there already.")
    if empty := len(read) - len(points):
        print(f"Passed over {counted(empty, 'point')} without a result.")
    return 0


def _read(path: Path, arguments: argparse.Namespace) -> "list[Point | None]":
    from ..store.foreign import benchmark_json, liger_csv, perf_report_csv
    from ..store.foreign.spreadsheet import BadContent, decode

    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise BadContent(f"is larger than the limit of {_LARGEST_FILE >> 20} MiB")
        if (data := path.read_bytes()).startswith(b"PK\x03\x04"):
            raise BadContent("is a workbook or an archive; save it as CSV")
        text = decode(data)
        points: list[Point | None]
        if text.lstrip()[:1] in ("{", "["):
            points = list(benchmark_json.read(text))
        elif liger_csv.is_meant(text):
            points = list(liger_csv.read(text, arguments.dates))
        else:
            given = perf_report_csv.Missing(arguments.gpu, _date(arguments.date, arguments.dates), arguments.unit)
            points = list(perf_report_csv.read(text, path.stem, given))
        if not points:
            raise BadContent("has no results")
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except BadContent as error:
        raise UsageError(f"{path}: {error}") from None
    return points


def _date(text: str | None, order: "DateOrder | None") -> datetime.datetime | None:
    from ..store.foreign.spreadsheet import BadContent, time_reader

    try:
        return time_reader([text], order)(text) if text else None
    except BadContent as error:
        raise UsageError(f"--date: {error}") from None
    except (ValueError, OverflowError):
        raise UsageError(f"--date: expected a date such as 2026-03-31 or '2026-03-31 14:00', got {text!r}") from None

"""Add the CSV of Liger-Kernel or of triton.testing.perf_report, or pytest-benchmark's JSON, to the store."""

import argparse
import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UsageError
from .options import add_store_option, find_store

if TYPE_CHECKING:
    from ..store.foreign.perf_report_csv import KnownPlots
    from ..store.foreign.points import Point
    from ..store.foreign.spreadsheet import DateOrder

_MAX_FILE_BYTES = 256 << 20
_ZIP_SIGNATURE = b"PK\x03\x04"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate import` to its parser."""
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--dates", choices=["dmy", "mdy"], help="where a date such as 03/04/2025 could be either")
    group = parser.add_argument_group("what perf_report's CSV does not say")
    group.add_argument("--gpu", "--hardware", metavar="NAME", help="the GPU that it was measured on")
    group.add_argument("--date", help="when, such as 2026-03-31 or '2026-03-31 14:00'; in UTC unless it has a zone")
    group.add_argument("--unit", help="of the columns whose headings have none, such as ms or TFLOPS")
    group.add_argument(
        "--sizes", default="", metavar="NAME[,NAME]", help="the columns that hold sizes, where the file leaves it open"
    )
    add_store_option(parser)


def run(arguments: argparse.Namespace) -> int:
    """Read other tools' benchmark files, add the figures that the store lacks, and print how many those were."""
    from ..records.run import Run
    from ..report.formatting import escape_unprintable, format_count
    from ..store import files, history, runs
    from ..store.foreign.perf_report_csv import KnownPlots
    from ..store.foreign.points import group_into_runs, point_keys

    store = find_store(arguments)
    stored_keys: set[tuple[str, ...]] = set()
    plots = KnownPlots()
    for _, earlier in history.read_run_files(files.find_stored_files(store, "*-import-*.json"), Run, remarks=[]):
        stored_keys |= point_keys(earlier)
        plots.add_run(earlier)
    # Every file is read before anything is written, so a mistake in one leaves the store as it was.
    remarks: list[str] = []
    entries = [entry for path in arguments.files for entry in _read_points(path, arguments, plots, remarks)]
    points = [point for point in entries if point]
    new_points = [point for point in _drop_duplicates(points) if point.key not in stored_keys]
    for imported in group_into_runs(new_points):
        runs.add_to_history(store, imported)
    print(f"Added {len(new_points):,} figures; {len(points) - len(new_points):,} were there already.")
    empty_count = len(entries) - len(points)
    if empty_count:
        print(f"Passed over {format_count(empty_count, 'point')} without a result.")
    for remark in remarks:
        print(escape_unprintable(remark))
    return 0


def _drop_duplicates(points: "list[Point]") -> "list[Point]":
    """Return the imported figures without repeats. Raise UsageError if two differ for the same measurement."""
    unique: dict[tuple[str, ...], Point] = {}
    for point in points:
        first = unique.setdefault(point.key, point)
        if first.value != point.value:
            raise UsageError(
                f"{point.id} has two different figures for {point.run_info.stamp}; if a spreadsheet dropped the "
                "timestamps' seconds, save them in full"
            )
    return list(unique.values())


def _read_points(
    path: Path, arguments: argparse.Namespace, plots: "KnownPlots", remarks: list[str]
) -> "list[Point | None]":
    """Read the benchmark file at `path`, in whichever format it has, and return a list of its measurements.

    The list has None for each benchmark without a result. A CSV from Triton's `perf_report` lacks the GPU, date and
    unit, so the command line `arguments` give those. `plots` is the registry of known plots, in which such a file's
    name is looked up or added. Notes for the user are appended to `remarks`.
    """
    from ..store.foreign import benchmark_json, liger_csv, perf_report_csv
    from ..store.foreign.spreadsheet import BadContent, decode

    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise BadContent(f"is larger than the limit of {_MAX_FILE_BYTES >> 20} MiB")
        data = path.read_bytes()
        if data.startswith(_ZIP_SIGNATURE):
            raise BadContent("is a workbook or an archive; save it as CSV")
        text = decode(data)
        points: list[Point | None]
        if text.lstrip()[:1] in ("{", "["):
            points = list(benchmark_json.read(text))
        elif liger_csv.is_liger_csv(text):
            points = list(liger_csv.read(text, arguments.dates))
        else:
            date = _parse_date(arguments.date, arguments.dates)
            sizes = [name.strip() for name in arguments.sizes.split(",") if name.strip()]
            given = perf_report_csv.UserMetadata(arguments.gpu, date, arguments.unit, sizes)
            points = list(perf_report_csv.read(text, plots.find_or_add(path.stem), given, remarks))
        if not points:
            raise BadContent("has no results")
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except BadContent as error:
        raise UsageError(f"{path}: {error}") from None
    return points


def _parse_date(text: str | None, order: "DateOrder | None") -> datetime.datetime | None:
    """Parse the value of --date, or return None if it was not given. `order` says whether days or months come first."""
    from ..store.foreign.spreadsheet import BadContent, make_time_parser

    try:
        return make_time_parser([text], order)(text) if text else None
    except BadContent as error:
        raise UsageError(f"--date: {error}") from None
    except (ValueError, OverflowError):
        raise UsageError(f"--date: expected a date such as 2026-03-31 or '2026-03-31 14:00', got {text!r}") from None

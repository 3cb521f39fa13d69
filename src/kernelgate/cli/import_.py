"""Add Liger-Kernel's benchmark CSV, or pytest-benchmark's JSON, to the store."""

import argparse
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
    add_store_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..records.run import Run
    from ..store import files, history, runs
    from ..store.foreign.points import as_runs, keys_of

    store = store_of(arguments)
    # Every file is read before anything is written, so a mistake in one leaves the store as it was.
    points = [point for path in arguments.files for point in _read(path, arguments.dates)]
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
    return 0


def _read(path: Path, date_order: "DateOrder | None") -> "list[Point]":
    from ..store.foreign import benchmark_json, liger_csv
    from ..store.foreign.spreadsheet import BadContent, decode

    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise BadContent(f"is larger than the limit of {_LARGEST_FILE >> 20} MiB")
        if (data := path.read_bytes()).startswith(b"PK\x03\x04"):
            raise BadContent("is a workbook or an archive; save it as CSV")
        text = decode(data)
        points = list(
            benchmark_json.read(text) if text.lstrip()[:1] in ("{", "[") else liger_csv.read(text, date_order)
        )
        if not points:
            raise BadContent("has no results")
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except BadContent as error:
        raise UsageError(f"{path}: {error}") from None
    return points

"""Write the store, or the runs named, as CSV."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from ..errors import UsageError
from .options import add_store_option, find_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate export` to its parser."""
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="a run.json (default: the whole store)")
    parser.add_argument("--format", choices=["csv", "liger"], default="csv", help="default: csv")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    add_store_option(parser)


def run(arguments: argparse.Namespace) -> int:
    """Write the named runs, or else all those in the store, as CSV to --out or to standard output."""
    from ..records.run import Run
    from ..store import files, history
    from ..store.foreign import liger_csv, plain_csv
    from ..store.runs import read_run

    if arguments.out and arguments.out.suffix == ".json":
        raise UsageError(f"--out: {arguments.out} is named like a run, and would be overwritten with CSV")
    remarks: list[str] = []
    if arguments.runs:
        runs: Iterable[Run] = map(read_run, arguments.runs)
    else:
        run_files = history.list_run_files(find_store(arguments))
        runs = (stored_run for _, stored_run in history.read_run_files(run_files, Run, remarks))
    runs_by_hardware = (part for whole_run in runs for part in whole_run.by_hardware())
    writer = liger_csv if arguments.format == "liger" else plain_csv
    data = writer.write(runs_by_hardware).encode()
    if arguments.out:
        files.write(arguments.out, data)
    else:
        sys.stdout.buffer.write(data)
    for remark in remarks:
        print(f"kernelgate: {remark}", file=sys.stderr)
    return 0

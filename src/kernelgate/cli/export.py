"""Write the store, or the runs named, as CSV."""

import argparse
import sys
from pathlib import Path

from ..errors import UsageError
from .options import add_store_option, store_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="a run.json (default: the whole store)")
    parser.add_argument("--format", choices=["csv", "liger"], default="csv", help="default: csv")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    add_store_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..records.run import Run
    from ..store import files, history
    from ..store.foreign import liger_csv, plain_csv
    from ..store.runs import read_run

    if arguments.out and arguments.out.suffix == ".json":
        raise UsageError(f"--out: {arguments.out} is named like a run, and would be overwritten with CSV")
    remarks: list[str] = []
    stored = () if arguments.runs else history.readable(history.run_files(store_of(arguments)), Run, remarks)
    runs = map(read_run, arguments.runs) if arguments.runs else (each for _, each in stored)
    runs = (part for each in runs for part in each.by_hardware())
    data = (liger_csv if arguments.format == "liger" else plain_csv).write(runs).encode()
    if arguments.out:
        files.write(arguments.out, data)
    else:
        sys.stdout.buffer.write(data)
    for remark in remarks:
        print(f"kernelgate: {remark}", file=sys.stderr)
    return 0

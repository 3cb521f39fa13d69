"""Compare two saved runs."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", type=Path, metavar="A", help="the earlier run.json, or its folder")
    parser.add_argument("after", type=Path, metavar="B", help="the later one")
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write the reports here")


def run(arguments: argparse.Namespace) -> int:
    from ..errors import UsageError
    from ..judging.run import exit_code
    from ..report import console
    from ..run.outputs import REPORTS, require_own, write_reports
    from ..run.saved_runs import compare_runs
    from ..store.runs import read_run

    paths = [path / "run.json" if path.is_dir() else path for path in (arguments.before, arguments.after)]
    if arguments.out and (arguments.out / "run.json").resolve() in [path.resolve() for path in paths]:
        raise UsageError(f"--out: the reports would overwrite a run that is being compared, in {arguments.out}")
    if arguments.out:
        require_own(arguments.out, REPORTS)
    compared = compare_runs(*map(read_run, paths))
    console.print_report(compared, write_reports(arguments.out, compared) if arguments.out else None)
    return exit_code(compared.command, compared.verdict)

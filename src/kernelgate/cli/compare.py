"""Compare two saved runs."""

import argparse
from pathlib import Path

from .options import add_verbose_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate compare` to its parser."""
    parser.add_argument("before", type=Path, metavar="A", help="the earlier run.json, or its folder")
    parser.add_argument("after", type=Path, metavar="B", help="the later one")
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write the reports here")
    add_verbose_option(parser)


def run(arguments: argparse.Namespace) -> int:
    """Judge the later of two saved runs against the earlier, print the report, and return the exit code."""
    from ..errors import UsageError
    from ..judging.run import exit_code
    from ..report import console
    from ..run.outputs import REPORTS, find_run_file, require_safe_to_overwrite, write_reports
    from ..run.saved_runs import compare_runs
    from ..store.runs import read_run

    before, after, out = find_run_file(arguments.before), find_run_file(arguments.after), arguments.out
    if out:
        if (out / "run.json").resolve() in (before.resolve(), after.resolve()):
            raise UsageError(f"--out: the reports would overwrite a run that is being compared, in {out}")
        require_safe_to_overwrite(out, REPORTS)
    compared = compare_runs(read_run(before), read_run(after))
    page = write_reports(out, compared) if out else None
    console.print_report(compared, page, arguments.verbose)
    return exit_code(compared.command, compared.verdict)

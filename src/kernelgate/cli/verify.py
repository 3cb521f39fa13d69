"""Check and time Python files against a reference, with no manifest and no git."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import get_args

from ..records.case import Precision
from .options import add_correctness_options, build_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate verify` to its parser."""
    parser.add_argument(
        "reference", type=Path, metavar="REFERENCE", help="a problem in KernelBench's or GPU MODE's form"
    )
    parser.add_argument("candidates", type=Path, nargs="+", metavar="CANDIDATE", help="a file that solves it")
    parser.add_argument("--json", action="store_true", help="print run.json, and send the report to stderr")
    parser.add_argument("--allow-torch", action="store_true", help="let a candidate launch no kernel of its own")
    parser.add_argument(
        "--precision", choices=get_args(Precision), help="judge a float32 problem by this type's limits"
    )
    parser.add_argument(
        "--no-compile", action="store_false", dest="compiles_reference", help="time the reference only in eager mode"
    )
    add_correctness_options(parser, has_manifest=False)


def run(arguments: argparse.Namespace) -> int:
    """Judge the candidates, with --json print the run, and return the exit code."""
    from ..run.command_options import VerifyOptions
    from ..verify.driver.command import verify

    options = build_options(VerifyOptions, arguments)
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        exit_code, folder = verify(options)
    if options.json:
        print((folder / "run.json").read_text(encoding="utf-8"), end="")
    return exit_code

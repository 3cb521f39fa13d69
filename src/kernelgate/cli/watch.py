"""Check again whatever each saved change affects, on workers that are kept ready."""

import argparse
from dataclasses import replace

from . import correctness
from .options import options_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--perf", action="store_true", dest="times", help="once the checks pass, time the edit against the last commit"
    )
    correctness.add_checking_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..watch.command import watch

    options = options_of(arguments, "correctness")
    return watch(replace(options, kinds=("correctness", "perf"), base="HEAD") if options.times else options)

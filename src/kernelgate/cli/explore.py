"""Look for failing cases that the manifest lacks."""

import argparse
from dataclasses import replace

from . import correctness
from .options import number, options_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("exploring")
    group.add_argument(
        "--budget",
        type=number(float, 0.001, 1e6),
        default=30,
        metavar="SECONDS",
        help="for each operator (default: 30)",
    )
    group.add_argument(
        "--write", action="store_true", help="add the failures, and the cases that reach new code, to the manifest"
    )
    correctness.add_checking_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..explore.command import explore

    return explore(replace(options_of(arguments, "correctness"), coverage=True))

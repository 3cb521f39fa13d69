"""Look for failing cases that the manifest lacks."""

import argparse

from .options import add_correctness_options, build_options, number_between


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate explore` to its parser."""
    group = parser.add_argument_group("exploring")
    group.add_argument(
        "--budget",
        type=number_between(float, 0.001, 1e6),
        default=30,
        metavar="SECONDS",
        help="for each operator; its essential cases may take ten times as long (default: 30)",
    )
    group.add_argument(
        "--write", action="store_true", help="add the failures, and the cases that reach new code, to the manifest"
    )
    add_correctness_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Search for failing cases beyond those of the manifest, and return the exit code."""
    from ..explore.command import explore
    from ..run.command_options import ExploreOptions

    return explore(build_options(ExploreOptions, arguments, coverage=True))

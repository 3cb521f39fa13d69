"""Check again whatever each saved change affects, on workers that are kept ready."""

import argparse

from .options import add_correctness_options, build_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate watch` to its parser."""
    parser.add_argument(
        "--perf",
        action="store_const",
        dest="kinds",
        const=("correctness", "perf"),
        default=("correctness",),
        help="once the checks pass, time the edit against the last commit",
    )
    add_correctness_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Check the cases, and again after each save, until the user interrupts."""
    from ..run.command_options import WatchOptions
    from ..watch.command import watch

    return watch(build_options(WatchOptions, arguments))

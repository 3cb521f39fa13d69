"""Plant small faults in the Triton kernels, and see which of them the cases catch."""

import argparse
from pathlib import Path

from .options import add_check_options, add_run_options, build_options, number_between


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate mutate` to its parser."""
    group = parser.add_argument_group("mutating")
    group.add_argument("--base", default="", metavar="REF", help="only lines that differ from the merge base with REF")
    group.add_argument(
        "--min-score",
        type=number_between(float, 0, 1),
        default=0.0,
        metavar="F",
        help="exit with 1 if a smaller share is killed",
    )
    group.add_argument(
        "--survivors", type=Path, metavar="FILE", help="only the mutants that survived in this mutants.json"
    )
    add_check_options(group)
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run `kernelgate mutate`, which plants small bugs in the Triton kernels to see whether the test cases catch them.

    It reports the bugs that no case caught, and returns the exit code.
    """
    from ..explore.mutate import mutate
    from ..run.command_options import MutateOptions

    return mutate(build_options(MutateOptions, arguments))

"""Run the correctness grids."""

import argparse

from .options import add_check_options, add_run_options, add_shard_option, add_target_option, options_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_option(parser)
    add_checking_arguments(parser)


def add_checking_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("checks")
    add_check_options(group)
    group.add_argument("--sanitize", action="store_true", help="run under compute-sanitizer, where it is installed")
    group.add_argument("--dump", action="store_true", help="save each failure's tensors in the --out folder")
    group.add_argument("--coverage", action="store_true", help="also show what the cases reach of the kernels")
    add_target_option(parser)
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..adoption.driver.discovery import check_all
    from ..run.covering import cover, note_coverage
    from ..run.running import open_run

    with open_run(options_of(arguments, "correctness")) as run:
        for testbed in run.testbeds():
            check_all(run, testbed)
            if run.options.coverage:
                note_coverage(testbed, cover(testbed, testbed.cases).values())
    return run.exit_code

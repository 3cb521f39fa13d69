"""Run the correctness grids."""

import argparse

from .options import add_correctness_options, add_shard_option, build_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate correctness` to its parser."""
    add_shard_option(parser)
    add_correctness_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Check the selected correctness cases, with --coverage also report what they reach, and return the exit code."""
    from ..adoption.driver.discovery import check_all
    from ..run.command_options import CorrectnessOptions
    from ..run.covering import measure_coverage, report_coverage
    from ..run.running import open_run

    options = build_options(CorrectnessOptions, arguments)
    with open_run(options) as run:
        for testbed in run.testbeds():
            check_all(run, testbed)
            if options.coverage:
                report_coverage(testbed, measure_coverage(testbed, testbed.cases).values())
    return run.exit_code

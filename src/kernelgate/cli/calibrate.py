"""Measure the gate on this hardware: its false alarms on identical code, and the smallest slowdown that it finds."""

import argparse

from .options import add_run_options, build_options, number_between


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate calibrate` to its parser."""
    parser.add_argument(
        "--repeats", type=number_between(int, 1, 1000), default=5, metavar="N", help="gates (default: 5)"
    )
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run `kernelgate calibrate`, which measures how often timing noise is taken for a change. Return the exit code.

    The project's code is timed against an identical copy several times, so each difference found is a false alarm.
    """
    from ..adoption.driver.discovery import Discovery, add_adopted_cases
    from ..gate.calibration import calibrate
    from ..run.command_options import CalibrateOptions
    from ..run.running import open_run

    options = build_options(CalibrateOptions, arguments)
    with open_run(options) as run:
        for testbed in run.testbeds():
            add_adopted_cases(run, Discovery(testbed))
            run.record(calibrate(testbed, options.repeats))
    return run.exit_code

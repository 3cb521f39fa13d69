"""Measure the gate on this hardware: its false alarms on identical code, and the smallest slowdown that it finds."""

import argparse

from .options import add_run_options, number, options_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=number(int, 1, 1000), default=5, metavar="N", help="gates (default: 5)")
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..adoption.driver.discovery import Discovery, add_adopted_cases
    from ..gate.calibration import calibrate
    from ..run.running import open_run

    with open_run(options_of(arguments, "perf")) as run:
        for testbed in run.testbeds():
            add_adopted_cases(run, Discovery(testbed))
            run.record(calibrate(testbed))
    return run.exit_code

"""Measure the gate on this hardware: its false alarms on identical code, and the smallest slowdown that it finds."""

import argparse

from .options import add_run_options, number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=number(int, 1, 1000), default=5, metavar="N", help="gates (default: 5)")
    parser.set_defaults(peers=False, target="none")
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from .stages.calibration import calibrate
    from .stages.job import Job

    job = Job(arguments, kinds=["perf"])
    return job.run(lambda: calibrate(job, arguments.repeats))

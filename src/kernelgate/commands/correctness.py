"""Run the correctness grids."""

import argparse

from .options import add_run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from .stages.checking import check
    from .stages.job import Job

    job = Job(arguments, kinds=["correctness"])
    return job.run(lambda: check(job, job.cases))

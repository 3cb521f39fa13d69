"""Measure speed and memory, and compare them with the stored baseline."""

import argparse

from ..errors import UsageError
from .options import add_run_options, add_target_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument("--accept", action="store_true", help="merge this run's cases into the baseline")
    baseline.add_argument("--require-baseline", action="store_true", help="exit 3 if a case has no baseline")
    parser.add_argument("--no-peers", action="store_false", dest="peers", help="do not time the peers")
    add_target_option(parser)
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from .stages.against_baseline import accept, compare_with_baseline
    from .stages.job import Job
    from .stages.timing import measure_ceilings

    if arguments.accept and arguments.set:
        raise UsageError("--accept cannot be used with --set: a baseline holds the manifest's own cases")
    job = Job(arguments, kinds=["perf"])
    stage = accept if arguments.accept else compare_with_baseline

    def stages() -> None:
        stage(job)
        measure_ceilings(job, job.cases)

    return job.run(stages, also_inconclusive=["new", "missing"] if arguments.require_baseline else [])

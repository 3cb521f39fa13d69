"""Check a change: correctness, then its speed and memory against its merge base."""

import argparse

from .options import add_run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", required=True, metavar="REF", help="the branch or commit that the change goes into")
    parser.add_argument("--peers", action="store_true", help="also time the peers")
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from .stages.against_base import compare_with_base
    from .stages.base import checked_out
    from .stages.checking import Checking
    from .stages.job import Job

    job = Job(arguments, kinds=["correctness", "perf"])
    with checked_out(job, arguments.base) as base:

        def stages() -> None:
            Checking(job).run([case for case in job.cases if case.kind == "correctness"])
            compare_with_base(job, base, [case for case in job.cases if case.kind == "perf"])

        return job.run(stages, also_inconclusive=["missing"], base=base.commit)

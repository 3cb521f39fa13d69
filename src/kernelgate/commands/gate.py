"""Check a change: correctness, then its speed and memory against its merge base."""

import argparse

from .options import add_run_options, add_target_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", required=True, metavar="REF", help="the branch or commit that the change goes into")
    parser.add_argument("--base-python", metavar="PATH", help="run the base with this Python, as before an upgrade")
    parser.add_argument("--all", action="store_true", help="also run what the change cannot affect")
    parser.add_argument("--peers", action="store_true", help="also time the peers")
    add_target_option(parser)
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from .stages.against_base import gate
    from .stages.base import checked_out
    from .stages.job import Job

    job = Job(arguments, kinds=["correctness", "perf"])
    with checked_out(job, arguments.base, arguments.base_python) as base:
        return job.run(lambda: gate(job, base), base=(base.commit, base.tree))

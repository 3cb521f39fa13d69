"""Run the correctness grids."""

import argparse
from typing import get_args

from ..errors import UsageError, suggest
from ..records.case import CheckName
from .options import add_run_options

_CHECKS = [name for name in get_args(CheckName) if name != "sanitizer"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("checks")
    some = group.add_mutually_exclusive_group()
    some.add_argument(
        "--check", action="append", metavar="NAME", help=f"only this one; repeatable: {', '.join(_CHECKS)}"
    )
    some.add_argument(
        "--quick", action="store_const", const=["accuracy"], dest="check", help="only values and gradients"
    )
    group.add_argument("--sanitize", action="store_true", help="run under compute-sanitizer, where it is installed")
    group.add_argument("--dump", action="store_true", help="save each failure's tensors in the --out folder")
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from .stages.checking import Checking
    from .stages.job import Job

    for name in arguments.check or []:
        if name not in _CHECKS:
            raise UsageError(f"--check: there is no check {name!r}; {suggest(name, _CHECKS)}")
    job = Job(arguments, kinds=["correctness"], sanitize=arguments.sanitize)
    checking = Checking(job, arguments.check, job.outputs.folder / "dumps" if arguments.dump else None)
    return job.run(lambda: checking.run(job.cases))

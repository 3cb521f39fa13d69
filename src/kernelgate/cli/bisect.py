"""Find the first commit at which a case fails or is slower. The work tree is never touched."""

import argparse

from ..errors import UsageError
from .options import add_execution_options, add_project_options, add_settings_option, add_target_option, build_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate bisect` to its parser."""
    parser.add_argument("--good", required=True, metavar="REF", help="a commit at which the case is as it should be")
    parser.add_argument("--bad", default="HEAD", metavar="REF", help="a later one at which it is not (default: HEAD)")
    parser.add_argument("--case", required=True, action="append", dest="case_ids", metavar="ID", help="the case's id")
    add_settings_option(parser)
    add_project_options(parser)
    add_target_option(parser)
    add_execution_options(parser.add_argument_group("how to run it"))


def run(arguments: argparse.Namespace) -> int:
    """Search the commits from --good to --bad for the first at which one case is worse. Return the exit code."""
    from ..gate.bisecting import bisect
    from ..run.command_options import BisectOptions

    if len(set(arguments.case_ids)) > 1:
        raise UsageError("--case: bisect follows one case")
    return bisect(build_options(BisectOptions, arguments))

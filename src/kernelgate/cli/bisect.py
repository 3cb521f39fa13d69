"""Find the first commit at which a case fails or is slower. The work tree is never touched."""

import argparse

from ..errors import UsageError
from .options import add_how_options, add_project_options, add_settings_option, add_target_option, options_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--good", required=True, metavar="REF", help="a commit at which the case is as it should be")
    parser.add_argument("--bad", default="HEAD", metavar="REF", help="a later one at which it is not (default: HEAD)")
    parser.add_argument("--case", required=True, action="append", dest="case_ids", metavar="ID", help="the case's id")
    add_settings_option(parser)
    add_project_options(parser)
    add_target_option(parser)
    add_how_options(parser.add_argument_group("how to run it"))


def run(arguments: argparse.Namespace) -> int:
    from ..gate.bisecting import bisect

    if len(set(arguments.case_ids)) > 1:
        raise UsageError("--case: bisect follows one case")
    return bisect(options_of(arguments, "correctness", "perf"))

"""Put the project's own tests in the manifest, run them, and check the calls that they make."""

import argparse

from .options import add_how_options, add_project_options, add_resume_option, add_target_option, options_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kernelgate adopt [PYTEST_ARGUMENT ...] [--run PROGRAM] [OPTION ...]"
    parser.epilog = "Every other argument goes to pytest, such as a folder, a node id, -k or -m."
    parser.add_argument(
        "--run",
        action="append",
        default=[],
        dest="programs",
        metavar="PROGRAM",
        help="time the calls of this Python file, given with its arguments as one word; repeatable",
    )
    add_project_options(parser)
    add_target_option(parser)
    add_how_options(how := parser.add_argument_group("how to run it"))
    add_resume_option(how)
    parser.set_defaults(passed_on=[])


def run(arguments: argparse.Namespace) -> int:
    from ..adoption.driver.command import adopt

    pytest_arguments, programs = (vars(arguments).pop(name) for name in ("passed_on", "programs"))
    return adopt(options_of(arguments, "correctness"), pytest_arguments, programs)

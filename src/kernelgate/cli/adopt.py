"""Put the project's own tests in the manifest, run them, and check the calls that they make."""

import argparse

from .options import add_execution_options, add_project_options, add_resume_option, add_target_option, build_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate adopt` to its parser."""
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
    how = parser.add_argument_group("how to run it")
    add_execution_options(how)
    add_resume_option(how)
    parser.set_defaults(pytest_arguments=[])


def run(arguments: argparse.Namespace) -> int:
    """Add the project's tests to the manifest, run them, check the calls that they make, and return the exit code."""
    from ..adoption.driver.command import adopt
    from ..run.command_options import AdoptOptions

    return adopt(build_options(AdoptOptions, arguments))

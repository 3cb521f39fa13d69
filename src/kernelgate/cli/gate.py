"""Check a change: correctness, then its speed and memory against its merge base."""

import argparse

from .options import add_run_options, add_shard_option, add_target_option, build_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate gate` to its parser."""
    parser.add_argument("--base", required=True, metavar="REF", help="the branch or commit that the change goes into")
    parser.add_argument("--base-python", metavar="PATH", help="run the base with this Python, as before an upgrade")
    parser.add_argument("--all", action="store_true", dest="run_all", help="also run what the change cannot affect")
    parser.add_argument("--strict", action="store_true", help="a failure that the base shares blocks too")
    parser.add_argument("--partial", action="store_true", help="another job judges what this device cannot")
    parser.add_argument("--peers", action="store_true", help="also time the peers")
    add_target_option(parser)
    add_shard_option(parser)
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Judge the work tree's correctness and speed against its merge base with --base, and return the exit code."""
    from ..gate.command import gate
    from ..run.command_options import GateOptions

    return gate(build_options(GateOptions, arguments))

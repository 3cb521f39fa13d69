"""Check a change: correctness, then its speed and memory against its merge base."""

import argparse

from .options import add_run_options, add_shard_option, add_target_option, options_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    from ..gate.command import gate

    return gate(options_of(arguments, "correctness", "perf"))

"""Join the shards of a run with --shard into one run."""

import argparse
from pathlib import Path

from .options import add_store_option, add_verbose_option, find_project_root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate merge` to its parser."""
    parser.add_argument(
        "shards", nargs="+", type=Path, metavar="DIR", help="each shard's --out folder, or its run.json"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the reports (default: .kernelgate/merge)")
    add_store_option(parser)
    add_verbose_option(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run `kernelgate merge`, which joins the results of a run that was split among several jobs with --shard.

    It writes the reports of the whole run, and returns that run's exit code.
    """
    from ..run.merging import merge

    return merge(arguments.shards, arguments.out, arguments.store, find_project_root(), arguments.verbose)

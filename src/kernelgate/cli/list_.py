"""Show the manifest's operators and cases."""

import argparse
from pathlib import Path

from ..backends import kinds
from .options import add_manifest_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifest_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..manifest import project
    from ..manifest.selection import Selection
    from ..report.cases import print_cases

    loaded = project.load(*project.locate(Path.cwd(), arguments.manifest), kinds(), seed=arguments.seed)
    print_cases(Selection(["correctness", "perf"], arguments.ops, nightly=True).require(loaded.cases))
    return 0

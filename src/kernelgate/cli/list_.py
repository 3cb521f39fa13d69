"""Show the manifest's operators and cases."""

import argparse
from pathlib import Path

from ..backends import device_kinds
from .options import add_manifest_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate list` to its parser."""
    add_manifest_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Print the manifest's operators and all their cases, the nightly ones included."""
    from ..manifest import project
    from ..manifest.selection import Selection
    from ..report.cases import print_cases

    root, manifest = project.locate(Path.cwd(), arguments.manifest)
    loaded = project.load(root, manifest, device_kinds(), seed=arguments.seed)
    print_cases(Selection(["correctness", "perf"], arguments.ops, nightly=True).require(loaded.cases))
    return 0

"""Print the manifest's JSON Schema, for an editor."""

import argparse

from ..backends import device_kinds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add no arguments, since `kernelgate schema` takes none."""


def run(arguments: argparse.Namespace) -> int:
    """Print the manifest's JSON Schema to standard output."""
    from ..manifest import json_schema

    print(json_schema.render(list(device_kinds())), end="")
    return 0

"""Print the manifest's JSON Schema, for an editor."""

import argparse

from ..backends import kinds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing, since the command takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    from ..manifest import json_schema

    print(json_schema.render(list(kinds())), end="")
    return 0

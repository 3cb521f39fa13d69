"""Print the manifest's JSON Schema, for an editor."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    from ..manifest import json_schema

    print(json_schema.render(), end="")
    return 0

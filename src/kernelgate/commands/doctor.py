"""Check a cluster: each node's GPUs, versions and problems."""

import argparse
import os

from .options import add_cluster_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cluster_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..errors import InfrastructureError
    from ..report.nodes import print_nodes
    from ..runner.ray_start import connected

    with connected(arguments.address or os.environ.get("RAY_ADDRESS") or None) as cluster:
        answers = cluster.survey(cluster.nodes, arguments.wait)
    return InfrastructureError.exit_code if print_nodes(answers) else 0

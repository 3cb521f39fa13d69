"""Check a cluster: each node's GPUs, versions and problems."""

import argparse
import os

from .options import add_cluster_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `kernelgate doctor` to its parser."""
    add_cluster_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Print each node's GPUs, versions and problems. Return 3 if there is a problem, and else 0."""
    from ..errors import InfrastructureError
    from ..execution.ray.preflight import examine
    from ..execution.ray.start import connected
    from ..report.nodes import print_checkup

    with connected(arguments.address or os.environ.get("RAY_ADDRESS") or None) as cluster:
        checkup = examine(cluster.survey(cluster.nodes, arguments.wait))
    print_checkup(checkup)
    return InfrastructureError.exit_code if checkup.problem_count else 0

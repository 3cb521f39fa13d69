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
    from ..execution.ray.preflight import check_cluster
    from ..execution.ray.start import connect_to_ray
    from ..report.nodes import print_checkup

    with connect_to_ray(arguments.address or os.environ.get("RAY_ADDRESS") or None) as cluster:
        checkup = check_cluster(cluster.query_nodes(cluster.nodes, arguments.wait))
    print_checkup(checkup)
    return InfrastructureError.exit_code if checkup.problem_count else 0

"""Points Ray's probe for its own address at the head. Off loopback, Ray aims a socket at a public address for that."""

import os
from typing import Any

import wrapt


@wrapt.when_imported("ray._common.network_utils")
def _aim_at_the_head(module: Any) -> None:
    probe = module.node_ip_address_from_perspective
    module.node_ip_address_from_perspective = lambda address=None: probe(address or os.environ["RAY_ADDRESS"])

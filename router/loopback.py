"""Keeps a Serve replica on loopback where the rest of its Ray node is.

Serve gives each replica a gRPC port for other deployments' calls, on every address, and has no
setting for it. Callers only ever use the node's own address.
"""

from typing import Any

import ray
from ray._common.network_utils import build_address, is_localhost
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica


def keep_to_loopback() -> None:
    """For a deployment's constructor, which runs before Serve opens that port."""
    node = ray.util.get_node_ip_address()

    def add_port(server: Any, address: str) -> int:
        port: int = add_port_to_grpc_server(server, build_address(node, address.split(":")[-1]))
        return port

    if is_localhost(node):
        replica.add_port_to_grpc_server = add_port  # type: ignore[attr-defined]

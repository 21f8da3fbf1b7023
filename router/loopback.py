"""Keeps a Serve replica on loopback where the rest of its Ray node is.

Serve gives each replica a gRPC port for other deployments' calls, on every address, and has no
setting for it. Callers only ever use the node's own address.
"""

from typing import Any

import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica

LOOPBACK = "127.0.0.1"


def keep_to_loopback() -> None:
    """For a deployment's constructor, which runs before Serve opens that port."""
    if ray.util.get_node_ip_address() == LOOPBACK:
        replica.add_port_to_grpc_server = _add_on_loopback  # type: ignore[attr-defined]


def _add_on_loopback(server: Any, address: str) -> int:
    port: int = add_port_to_grpc_server(server, address.replace("[::]", LOOPBACK))
    return port

"""Finds the ports that a `serve run` has opened to other machines."""

import contextlib
import ipaddress
import os

import psutil


def open_to_others(served):
    """Return the address, port and program of each listener beyond loopback.

    Serve's port for HAProxy's metrics is left out, since its address cannot be set.
    """
    found = set()
    for process in served.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            listening = [c.laddr for c in process.net_connections("tcp") if c.status == "LISTEN"]
            found |= {(*at, process.name()) for at in listening if not _is_loopback(at.ip)}
    return {at for at in found if at[1] != int(os.environ["RAY_SERVE_HAPROXY_METRICS_PORT"])}


def _is_loopback(ip):
    return ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback

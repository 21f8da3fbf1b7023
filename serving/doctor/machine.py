"""Looks at the machine that it runs on."""

import socket


def why_port_is_closed(host: str, port: int) -> str | None:
    """Return why a server could not listen on this port, or None if it could."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return f"cannot listen on port {port} of {host or 'every address'}: {error.strerror}"
    return None

"""Checks that the service's ports are free before it starts."""

import os
import socket
from contextlib import suppress

import psutil

from deployments.common.errors import SetupError


def require_free_ports(http_port: int) -> None:
    """Raise `SetupError` if `http_port` or Serve's fallback proxy port is in use.

    Two Serve instances would share the port, and receive each other's requests.
    """
    for port in (http_port, int(os.environ.get("RAY_SERVE_FALLBACK_PROXY_HTTP_PORT", 8500))):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            listener = _describe_listener(port)
            raise SetupError(f"port {port} is taken by {listener}; stop that process, and start again") from None


def _describe_listener(port: int) -> str:
    """Return the name and pid of the process that listens on `port`, or a generic description if none is visible."""
    with suppress(psutil.Error):  # other users' processes may be hidden
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port and connection.pid:
                return f"{psutil.Process(connection.pid).name()} (pid {connection.pid})"
    return "another process, such as a second Ray Serve"

"""Writes messages to the terminal that started the service."""

import sys


def log_to_console(message: str) -> None:
    """Write `message` to the terminal that started the service."""
    # In throughput-optimized mode, Serve redirects logging and `sys.stderr` to files. Ray forwards `sys.__stderr__`.
    if sys.__stderr__:
        sys.__stderr__.write(f"appellate: {message}\n")
        sys.__stderr__.flush()

"""The callback of Serve's controller, named in serve_config.yaml. No other hook runs before Serve binds its ports."""

from deployments.common.console import log_to_console
from deployments.common.errors import SetupError
from deployments.config.ports import require_free_ports
from deployments.serving import ray_compat


def on_start() -> None:
    """Check that Serve's ports are free, and make a shutdown stop the deployments before the proxies."""
    starting = ray_compat.find_starting_controller()
    if starting is None:
        log_to_console("unsupported Ray version: ports are not checked, and a shutdown may abort open streams")
        return
    if not starting.is_restart:  # after a restart of the controller, our own proxies hold the ports
        try:
            require_free_ports(starting.http_port)
        except SetupError as error:
            log_to_console(f"cannot start: {error}")
            raise
    ray_compat.patch_shutdown_order(starting.controller)

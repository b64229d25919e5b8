"""Every use of Ray's private API, internal names and message texts. Review this file before raising Ray's bound."""

import inspect
import re
from typing import Any, NamedTuple

import ray
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

HEAD_NODE_RESOURCE = "node:__internal_head__"
_REPLICA_ACTOR_PREFIX = "SERVE_REPLICA::"  # followed by application#deployment#replica_id
_REQUIRED_RESOURCES = re.compile(r"Resources required for each replica: (\{.*?\})")


class StartingController(NamedTuple):
    controller: Any
    http_port: int
    is_restart: bool


def set_cluster_default(key: str, value: str) -> str:
    """Store `value` in the cluster's key-value store unless `key` exists, and return the stored value."""
    _internal_kv_put(key, value, overwrite=False)
    return _internal_kv_get(key).decode()


def list_running_deployments() -> set[str]:
    """Return the deployments that have a replica. `serve.status` lists none while an application is being built."""
    if not ray.is_initialized():
        return set()
    actor_names = [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)]
    return {name.split("#")[-2] for name in actor_names if name.startswith(_REPLICA_ACTOR_PREFIX)}


def parse_required_resources(status_message: str) -> str | None:
    """Return the resources that an unschedulable replica is waiting for, if Serve's status message names them."""
    match = _REQUIRED_RESOURCES.search(status_message)
    return match[1] if match else None


def find_starting_controller() -> StartingController | None:
    """Return the Serve controller whose `__init__` is on the call stack, or None if no frame matches.

    The stack is inspected because the controller passes no arguments to its start-up callback.
    """
    for frame_info in inspect.stack(context=0):
        variables = frame_info.frame.f_locals
        if {"self", "http_options", "reconstructed"} <= variables.keys():
            controller = variables["self"]
            if hasattr(controller, "shutdown") and hasattr(controller, "graceful_shutdown"):
                return StartingController(controller, variables["http_options"].port, variables["reconstructed"])
    return None


def patch_shutdown_order(controller: Any) -> None:
    """Replace `controller.shutdown` so that the deployments stop before the proxies.

    Serve kills its proxies first, which aborts every open response.
    """
    original_shutdown = controller.shutdown

    def advance_shutdown() -> None:
        """Run the next shutdown step. The control loop calls this ten times a second until the controller exits."""
        controller.application_state_manager.shutdown()
        controller.deployment_state_manager.shutdown()
        if not controller.deployment_state_manager.is_ready_for_shutdown():
            return
        controller.proxy_state_manager.shutdown()
        if controller._shutdown_event.is_set():
            original_shutdown()
        elif controller.proxy_state_manager.is_ready_for_shutdown():
            # `serve run` waits on this event. If the controller exited first, Ray would print a failed task.
            controller._shutdown_event.set()

    controller.shutdown = advance_shutdown

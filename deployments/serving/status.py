"""Polls Serve's controller for each deployment's state, so that a health check never waits for a model."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from ray import serve
from ray.serve.schema import DeploymentStatusOverview

from deployments.common.console import log_to_console
from deployments.config.base import CheckpointConfig
from deployments.schemas.deployment import State
from deployments.serving import ray_compat
from deployments.serving.client import DeploymentClient
from deployments.serving.load_failure import LoadFailure

_HEALTHY_POLL_DELAY_S = 3.5  # each poll costs the router and the controller tens of milliseconds
_FAST_POLL_DURATION_S = 15  # after a replica is lost; the controller detects that only at its next health check
_SERVING_REPLICA_STATES = ("RUNNING", "PENDING_MIGRATION", "UPDATING")


class StatusWatcher:
    def __init__(
        self,
        application_name: str,
        clients: dict[str, DeploymentClient],
        checkpoints: dict[str, CheckpointConfig],
        replica_lost: asyncio.Event,
    ) -> None:
        self._application_name = application_name
        self._clients = clients
        self._checkpoints = checkpoints
        self._replica_lost = replica_lost
        self._fast_poll_deadline = 0.0
        self._devices: dict[str, str | None] = {}
        self._ever_ready: set[str] = set()

    async def poll_status(self) -> None:
        """Update each client's state from Serve, or shut the clients down if the application is being deleted.

        If all deployments are up and no replica was lost recently, then wait `_HEALTHY_POLL_DELAY_S` or until one is.
        """
        application = (await asyncio.to_thread(serve.status)).applications.get(self._application_name)
        if application is None or application.status == "DELETING":
            for client in self._clients.values():
                client.begin_shutdown()
            return
        await self._update_clients(application.deployments)
        if time.monotonic() > self._fast_poll_deadline and self._are_all_up():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._replica_lost.wait(), _HEALTHY_POLL_DELAY_S)
        if self._replica_lost.is_set():
            self._replica_lost.clear()
            self._fast_poll_deadline = time.monotonic() + _FAST_POLL_DURATION_S

    def _are_all_up(self) -> bool:
        return all(client.state.can_answer for client in self._clients.values())

    async def _update_clients(self, statuses: dict[str, DeploymentStatusOverview]) -> None:
        """Set each client's state and Unix socket use from Serve's `statuses`, and log each change of state."""
        were_all_up = self._are_all_up()
        for name, client in self._clients.items():
            old_state = client.state
            if name in statuses:
                client.update_state(await self._resolve_state(name, statuses[name]))
                client.set_socket_enabled(_has_single_fixed_replica(statuses[name], self._checkpoints.get(name)))
            # During a build, and after a failed one, Serve runs deployments without listing them.
            elif old_state.name == "starting" and (device := await client.ping()):
                client.update_state(State("ready", 1, device=device))
            new_state = client.state
            if (new_state.name, new_state.reason) != (old_state.name, old_state.reason):
                log_to_console(f"{name} is {new_state.name}" + (f": {new_state.reason}" if new_state.reason else ""))
        if self._are_all_up() and not were_all_up:
            log_to_console("all deployments are up")

    async def _resolve_state(self, name: str, status: DeploymentStatusOverview) -> State:
        """Return the `State` for Serve's `status`, with what Serve omits: a Hub outage, and the model's device."""
        state = convert_status(status)
        checkpoint = self._checkpoints.get(name)
        if checkpoint is None:
            return state
        if state.name == "starting" and checkpoint.outage and name not in self._ever_ready:
            return State("down", reason=f"{checkpoint.outage.reason}; its replica keeps trying")
        if state.name != "ready":
            self._devices.pop(name, None)
            return state
        self._ever_ready.add(name)
        device = self._devices.pop(name, None) or await self._clients[name].ping()
        if status.status == "HEALTHY":  # otherwise the replica that responded may be about to stop
            self._devices[name] = device
        return replace(state, device=device)


def _has_single_fixed_replica(status: DeploymentStatusOverview, checkpoint: CheckpointConfig | None) -> bool:
    """Return whether the deployment has exactly one replica, with no update in progress and no autoscaling."""
    has_autoscaling = bool(checkpoint and checkpoint.autoscaling)
    return status.status == "HEALTHY" and sum(status.replica_states.values()) == 1 and not has_autoscaling


def convert_status(status: DeploymentStatusOverview) -> State:
    """Return the `State` for Serve's deployment status. One serving replica makes it `ready`, whatever else failed."""
    replica_counts = {str(getattr(state, "value", state)): count for state, count in status.replica_states.items()}
    if serving_count := sum(replica_counts.get(state, 0) for state in _SERVING_REPLICA_STATES):
        return State("ready", serving_count)
    if failure := LoadFailure.decode(status.message):
        return State("down", reason=f"{failure.model} failed to load: {failure.cause}")
    if status.status == "DEPLOY_FAILED":
        return State("down", reason="its replica cannot start; Serve's log says why")
    if status.status == "UNHEALTHY":
        reason = "its replica died or failed a health check, and is being replaced"
        return State("starting", reason=reason, recovering=True)
    if resources := ray_compat.parse_required_resources(status.message):
        return State("starting", reason=f"waiting for a node with {resources} free")
    if status.status in ("HEALTHY", "DOWNSCALING"):
        return State("idle")
    return State("starting")

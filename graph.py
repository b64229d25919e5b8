"""Binds each model of a config to its own deployment, behind one router."""

import os
import pkgutil
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from deployments.common.console import log_to_console
from deployments.common.errors import HubOutageError, SetupError
from deployments.config import hub
from deployments.config.application import Config, UnavailableModel
from deployments.config.base import CheckpointConfig
from deployments.config.kinds import KINDS
from deployments.config.loader import load_arguments
from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.verifier import VerifierConfig
from deployments.router import Router
from deployments.schemas.deployment import LEDGER
from deployments.serving import ray_compat
from deployments.verifier import LedgerReplica

HEAD_NODE_ACTOR_OPTIONS = {"num_cpus": 0, "resources": {ray_compat.HEAD_NODE_RESOURCE: 0.001}}
DEFAULT_ENVIRONMENT = {
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # 4 MB by default: less than one request
    "TOKENIZERS_PARALLELISM": "false",  # leave the cores to the forward pass
    # glibc would unmap each large tensor, and page-fault it in again for the next layer.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(96 << 20),
    "MALLOC_TOP_PAD_": str(32 << 20),
}


def build(args: dict[str, Any]) -> serve.Application:
    """Build the Serve application from the `args` of a Serve config."""
    try:
        config = hub.retry_until_reachable(partial(_load_config, args))
    except SetupError as error:
        log_to_console(f"cannot start: {error}")
        raise RayServeException(str(error)) from None  # Serve retries a build after any other exception
    use_gpus = config.require_gpu or (ray.is_initialized() and ray.cluster_resources().get("GPU", 0) > 0)
    create_deployment = partial(_create_deployment, drain_timeout_s=config.limits.deadline_s)
    handles = {}
    verifiers = {name: model for name, model in config.models.items() if isinstance(model, VerifierConfig)}
    if verifiers:
        deployment = create_deployment(LedgerReplica, LEDGER, HEAD_NODE_ACTOR_OPTIONS, health_check_timeout_s=5)
        ledger = deployment.bind(config.state_dir, verifiers)
    for name, model in config.models.items():
        if isinstance(model, UnavailableModel):
            log_to_console(f"{name} is down: {model.reason}")
        for deployment_name, checkpoint in model.get_checkpoints(name).items():
            replica_class = pkgutil.resolve_name(str(KINDS[model.kind].deployment))
            deployment = create_deployment(
                replica_class, deployment_name, **_build_placement_options(checkpoint, use_gpus)
            )
            verifier_args = [name, model, ledger] if isinstance(model, VerifierConfig) else []
            handles[deployment_name] = deployment.bind(checkpoint, config.require_gpu, *verifier_args)
    if verifiers:
        handles[LEDGER] = ledger
    actor_options = HEAD_NODE_ACTOR_OPTIONS if config.routers == 1 else {"num_cpus": 0}
    return create_deployment(Router, "router", actor_options, num_replicas=config.routers).bind(config, handles)


def _load_config(args: dict[str, Any]) -> Config:
    """Load the config. Raise `SetupError` if a required or currently running model is unavailable.

    A Hub outage raises `HubOutageError`, which the caller retries. While the build fails or waits, Serve keeps the
    running application, and KubeRay keeps the running cluster.
    """
    config = load_arguments(args, Path())
    all_required = config.require_gpu if config.require_all_models is None else config.require_all_models
    running_deployments = ray_compat.list_running_deployments()
    for name, model in config.models.items():
        is_required = all_required or name in running_deployments
        if isinstance(model, UnavailableModel) and (is_required or model.cause is HubOutageError):
            raise model.cause(f"models.{name}: {model.reason}")
        for checkpoint in model.get_checkpoints(name).values():
            if checkpoint.outage and is_required:
                raise HubOutageError(f"models.{name}: {checkpoint.outage.reason}")
    return config


def _build_placement_options(config: CheckpointConfig, use_gpus: bool) -> dict[str, Any]:
    """Return a model's resource, replica count and health check arguments for `_create_deployment`."""
    actor_options: dict[str, Any] = {"num_cpus": config.cpu}
    # OpenMP threads busy-wait for milliseconds after each operator, which suits decoding. Shorten the wait where the
    # router needs the core right after a short request, or where the thread count cannot shrink for another model.
    # A much lower count would let threads sleep within a forward pass, and waking them is slow on a shared host.
    if isinstance(config, EmbedderConfig) or config.needs_fixed_threads:
        actor_options["runtime_env"] = {"env_vars": {"GOMP_SPINCOUNT": "50000"}}
    if use_gpus and config.gpu:
        actor_options |= {"num_gpus": config.gpu, "accelerator_type": config.accelerator_type}
    options = {"actor_options": actor_options, "health_check_timeout_s": min(config.stuck_after_s, 10)}
    if config.autoscaling:
        interval_s = min(config.autoscaling.look_back_period_s / 3, 10)
        return {**options, "autoscaling_config": {**dict(config.autoscaling), "metrics_interval_s": interval_s}}
    return {**options, "num_replicas": config.replicas}


def _create_deployment(
    cls: type, name: str, actor_options: dict[str, Any], drain_timeout_s: float, **options: Any
) -> Any:
    """Return a Serve deployment of `cls`, with the environment and the settings that all deployments share."""
    environment = {key: os.environ.get(key, value) for key, value in DEFAULT_ENVIRONMENT.items()}
    environment |= actor_options.get("runtime_env", {}).get("env_vars", {})
    # If a GPU fraction or whole cores are reserved, a new replica may be unschedulable until the old one stops.
    can_surge = "num_gpus" not in actor_options and actor_options["num_cpus"] < 1
    return serve.deployment(
        cls,
        name=name,
        ray_actor_options={**actor_options, "runtime_env": {"env_vars": environment}},
        max_ongoing_requests=10_000,  # our own queues enforce the limits
        max_surge_percent=100 if can_surge else 0,
        max_constructor_retry_count=3,
        health_check_period_s=5,
        graceful_shutdown_wait_loop_s=1,
        graceful_shutdown_timeout_s=drain_timeout_s,
        **options,
    )

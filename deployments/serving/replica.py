"""Base classes of the deployments: RPC dispatch, and the loading and health checks of a model."""

import asyncio
import ctypes
import gc
import os
import platform
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

from deployments.common.console import log_to_console
from deployments.common.errors import GpuUnusableError, to_service_error
from deployments.config import hub
from deployments.config.base import CheckpointConfig
from deployments.serving import ray_compat
from deployments.serving.load_failure import LoadFailure
from deployments.serving.metrics import ReplicaMetrics
from deployments.serving.unix_socket.connection import CONNECT_METHOD
from deployments.serving.unix_socket.server import UnixSocketServer

if TYPE_CHECKING:
    from deployments.engine.device import Device
    from deployments.models.base import Model


class RpcServer:
    """Dispatches a `DeploymentClient`'s calls, from either transport, to the methods of `target`."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._socket_server = UnixSocketServer(self.call, self.stream)

    async def call(self, method: str, *args: Any) -> Any:
        """Call the target's `method` and return its result.

        An exception is returned as a `ServiceError` value, so that Ray neither logs it nor wraps it in a traceback.
        """
        try:
            handler = self._socket_server.connect if method == CONNECT_METHOD else getattr(self._target, method)
            return await handler(*args)
        except Exception as error:
            return to_service_error(error)

    async def stream(self, method: str, *args: Any) -> AsyncGenerator[Any, None]:
        """Yield the items of the target's `method`. An exception is yielded as a final `ServiceError` value."""
        try:
            async with aclosing(getattr(self._target, method)(*args)) as items:
                async for item in items:
                    yield item
        except Exception as error:
            yield to_service_error(error)

    async def __del__(self) -> None:
        """Finish the running Unix socket calls. Serve awaits this at shutdown, even if the constructor failed."""
        if hasattr(self, "_socket_server"):
            await self._socket_server.drain()


class Replica(RpcServer):
    """Hosts one model."""

    def load_model(self, config: Any, device: "Device") -> "Model":
        """Construct the model. Import its class in this method, so that the builder and the router import no torch."""
        raise NotImplementedError

    async def __init__(self, config: CheckpointConfig, require_gpu: bool) -> None:  # type: ignore[misc]
        log_to_console(f"loading {config.model}, which is downloaded if it is not on disk")
        try:
            # The loader thread exits afterwards with its OpenMP pool, which would otherwise oversubscribe the cores.
            with ThreadPoolExecutor(1) as executor:
                self._model = await asyncio.wrap_future(executor.submit(self._load_with_fallback, config, require_gpu))
            await self._model.warm_up()
            _trim_heap()
        except Exception as error:
            raise RuntimeError(LoadFailure.from_exception(config.model, error).encode()) from error
        self._metrics = ReplicaMetrics(serve.get_replica_context().deployment)
        self._model.worker.observer = self._metrics
        super().__init__(self._model)

    async def check_health(self) -> None:
        """Export the occupancy metrics, and raise if the model is unhealthy. Serve calls this periodically."""
        self._metrics.record_occupancy(self._model.worker.get_occupancy())
        await self._model.check_health()

    def _load_with_fallback(self, config: CheckpointConfig, require_gpu: bool) -> "Model":
        """Load the model on the reserved GPU, if any. If that GPU is unusable, use the CPU unless `require_gpu`."""
        try:
            return self._load_on_device(config, ray.get_runtime_context().get_assigned_resources().get("GPU", 0))
        except GpuUnusableError as error:
            if require_gpu:
                raise
            log_to_console(f"{config.model} runs on the CPU, although a GPU is reserved for it: {error}")
        return self._load_on_device(config, gpu_fraction=0)

    def _load_on_device(self, config: CheckpointConfig, gpu_fraction: float) -> "Model":
        from deployments.engine.device import Device

        thread_count = config.threads or _choose_thread_count(config.cpu)
        device = Device.claim(thread_count, gpu_fraction, config.cuda_graphs, config.varlen_attention)
        return hub.retry_until_reachable(lambda: self.load_model(_pin_revision(config), device))


def _pin_revision(config: CheckpointConfig) -> CheckpointConfig:
    """Return `config`, with `revision` resolved to a commit if a Hub outage prevented that at start-up.

    The first replica to reach the Hub chooses the commit for all replicas.
    """
    if not config.outage:
        return config
    commit = hub.fetch_config_directory(config.model, config.revision).name
    revision = ray_compat.set_cluster_default(f"appellate-{config.outage.pin_key}", commit)
    return config.model_copy(update={"revision": revision})


def _trim_heap() -> None:
    """Release freed heap memory to the kernel. glibc would retain that of the weights' temporary copies."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _choose_thread_count(reserved_cpus: float) -> int:
    """Return `reserved_cpus` rounded down if it is at least 1, or else the node's usable core count.

    The node's count comes from Ray, which respects a container's CPU limit.
    """
    if reserved_cpus >= 1:
        return int(reserved_cpus)
    node_id = ray.get_runtime_context().get_node_id()
    core_count = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == node_id)
    if hasattr(os, "sched_getaffinity"):
        core_count = min(core_count, len(os.sched_getaffinity(0)))
    return max(int(core_count), 1)

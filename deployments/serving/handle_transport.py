"""The `Transport` over a Serve handle, which reaches any replica on any node."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError, RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.common.errors import ServiceError, UnavailableError
from deployments.serving.transport import ReplicaDiedError

logger = logging.getLogger(__name__)


class HandleTransport:
    def __init__(self, deployment_name: str, handle: DeploymentHandle) -> None:
        self._deployment_name = deployment_name
        self._call_handle: Any = handle.options(method_name="call")
        self._stream_handle: Any = handle.options(method_name="stream", stream=True)

    async def call(self, method: str, args: tuple[Any, ...]) -> Any:
        response = self._call_handle.remote(method, *args)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise
        except (RayError, RayServeException) as error:
            raise self._translate_error(error) from None

    async def stream(self, method: str, args: tuple[Any, ...]) -> AsyncGenerator[Any, None]:
        response = self._stream_handle.remote(method, *args)
        try:
            async for item in response:
                yield item
        except (RayError, RayServeException) as error:
            raise self._translate_error(error) from None
        finally:
            response.cancel()

    def _translate_error(self, error: Exception) -> ServiceError:
        """Return the `ServiceError` for a Ray exception. Log the type of an unexpected one."""
        name = self._deployment_name
        if isinstance(error, ActorDiedError | ActorUnavailableError):
            return ReplicaDiedError(f"a replica of {name} died during the request", error.actor_id)
        if isinstance(error, DeploymentUnavailableError):
            return UnavailableError(f"{name} is down; /health says why")
        logger.error("A call to %s failed with %s", name, type(error).__name__)
        return ServiceError(f"{name} failed unexpectedly; its log says why")

"""The interface through which a `DeploymentClient` reaches a replica's `RpcServer`."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from deployments.common.errors import UnavailableError


class ReplicaLostError(UnavailableError):
    """The replica did not complete the call, which can be sent again."""

    def __init__(self, message: str, replica_id: object = None) -> None:
        super().__init__(message)
        self.replica_id = replica_id


class ReplicaDiedError(ReplicaLostError):
    """Ray reports that the replica's process is dead or unreachable."""


class Transport(Protocol):
    """A failure of the transport is raised as a `ServiceError`. A failure of the method is returned as a value."""

    async def call(self, method: str, args: tuple[Any, ...]) -> Any:
        """Return the method's result. Cancelling the caller cancels the call on the replica."""

    def stream(self, method: str, args: tuple[Any, ...]) -> AsyncGenerator[Any, None]:
        """Yield the method's items. Closing the generator cancels the call on the replica."""

"""The router's interface to another deployment: its state, and typed methods that run on one of its replicas."""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

LEDGER = "ledger"  # the deployment that stores certificates and audits
Api = TypeVar("Api", covariant=True)


@dataclass(frozen=True)
class State:
    """A deployment's availability. Calls wait while it is `starting`, and fail while it is `down`.

    `idle` means scaled to zero; a request scales the deployment up.
    """

    name: Literal["ready", "idle", "starting", "down"]
    replicas: int = 0
    reason: str | None = None
    device: str | None = None
    recovering: bool = False  # it is `starting` because its replicas died or stopped answering

    @property
    def can_answer(self) -> bool:
        return self.name in ("ready", "idle")


class Deployment(Protocol[Api]):
    """A client of another deployment, as in `await embedder.remote.embed(request)`. Calls raise `ServiceError`."""

    @property
    def state(self) -> State: ...

    @property
    def remote(self) -> Api:
        """A proxy whose calls wait for a failed replica's replacement."""

    @property
    def remote_fail_fast(self) -> Api:
        """A proxy whose calls fail immediately while a replica is being replaced, for callers with a fallback."""

"""A fake Serve handle with scripted outcomes, and a `DeploymentClient` on it."""

import asyncio

from ray.exceptions import RayError

from deployments.common.context import start_request
from deployments.schemas.deployment import State
from deployments.serving.client import DeploymentClient

HANG = object()


class FakeResponse:
    """`outcome` is one call's result, or a list of a stream's items. A `RayError` is raised, and `HANG` blocks."""

    def __init__(self, outcome):
        self._outcome = outcome
        self.is_cancelled = False

    def __await__(self):
        return _resolve_outcome(self._outcome).__await__()

    async def __aiter__(self):
        for item in self._outcome:
            yield await _resolve_outcome(item)

    def cancel(self):
        self.is_cancelled = True


class FakeHandle:
    """Responds to each call with the next outcome, and hangs when none is left."""

    def __init__(self, outcomes):
        self._outcomes = iter(outcomes)
        self.responses = []

    def options(self, **_):
        return self

    def remote(self, *_):
        self.responses.append(FakeResponse(next(self._outcomes, HANG)))
        return self.responses[-1]


def create_client(*outcomes, deadline_s=5, replica_count=2):
    """Begin a request, and return a ready client and its handle."""
    start_request(deadline_s)
    handle = FakeHandle(outcomes)
    client = DeploymentClient("model", handle, asyncio.Event())
    client.update_state(State("ready", replica_count))
    return client, handle


async def _resolve_outcome(outcome):
    if outcome is HANG:
        await asyncio.Event().wait()
    if isinstance(outcome, RayError):
        raise outcome
    return outcome  # a replica returns a ServiceError as a value

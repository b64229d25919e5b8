"""Deployments that run in the test's own process."""

import asyncio
from types import SimpleNamespace

from deployments.common.context import start_request
from deployments.config.application import Config
from deployments.operations.registry import ModelRegistry
from deployments.schemas.deployment import State


class FakeDeployment:
    """A deployment whose calls go to an object, or to the given async functions."""

    def __init__(self, target=None, **methods):
        self.remote = self.remote_fail_fast = target or SimpleNamespace(**methods)
        self.state = State("ready", 1)


class FakeObserver:
    def __init__(self):
        self.statuses = []

    def record_request(self, model, status, _seconds):
        self.statuses.append((model, status))

    def record_decisions(self, *_):
        pass


def build_registry(models, deployments, **settings):
    """Start a request context, and return a registry of `models` with a `FakeObserver`."""
    start_request(10)
    return ModelRegistry(Config(models=models, **settings), deployments, FakeObserver())


class BlockingProxy:
    """Lets a test that is not async call an object's async methods."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        async def call_method(*args):
            return await getattr(self._target, name)(*args)

        return lambda *args: asyncio.run(call_method(*args))

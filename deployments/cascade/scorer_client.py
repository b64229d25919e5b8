"""The router's client for a verifier's language model replica: the quantized stand-in or the reference."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from deployments.cascade.tasks import TaskRegistry
from deployments.common.errors import BadRequestError, UnavailableError
from deployments.schemas.deployment import Deployment
from deployments.schemas.verification.fingerprint import ANY_TASK, LoadedModel, ModelFingerprint
from deployments.schemas.verification.messages import LabelScorerApi

Item = TypeVar("Item")
Result = TypeVar("Result")


class TaskNotDeployedError(Exception):
    """During a deploy, a replica of the old config has no fingerprint for a new task."""


class ScorerClient:
    def __init__(self, deployment: Deployment[LabelScorerApi], source: str) -> None:
        """`source` identifies the checkpoint that this router's config names."""
        self.deployment = deployment
        self._source = source

    async def fetch_fingerprint(self, task: str, tasks: TaskRegistry) -> ModelFingerprint:
        """Ask the replica for its fingerprint for `task`. Wait for it if it is starting."""
        definition = tasks.get_call_definition(task)
        if definition is None:
            return await self.deployment.remote.get_fingerprint(task)
        return (await self.deployment.remote.get_fingerprint(ANY_TASK)).bind_task(definition)

    async def get_latest_fingerprint(
        self, task: str, tasks: TaskRegistry, registered_model: LoadedModel | None
    ) -> ModelFingerprint | None:
        """Return the fingerprint registered in the audit ledger, or ask the replica if that is missing or outdated.

        Return None if the replica is down and has never registered.
        """
        registered = None
        if registered_model and registered_model.source == self._source:
            registered = tasks.get_fingerprint(task, registered_model)
        state = self.deployment.state
        is_first_start = state.name == "starting" and not state.recovering
        if registered is None or is_first_start:
            with suppress(UnavailableError):
                # An empty batch scores nothing, and its reply still has the model's fingerprints.
                empty_batch = await self.deployment.remote_fail_fast.score_prompts([])
                fingerprint = tasks.get_fingerprint(task, empty_batch.model)
                if fingerprint is None:
                    raise TaskNotDeployedError
                return fingerprint
        return registered

    async def describe_model(self) -> dict[str, str | int]:
        return await self.deployment.remote.describe()


async def bisect_rejected_batch(
    call: Callable[[list[Item]], Awaitable[list[Result]]],
    items: list[Item],
    on_reject: Callable[[BadRequestError], Result],
) -> list[Result]:
    """Return one result per item. If `call` rejects the batch, bisect it; an invalid item gets `on_reject(error)`.

    A replica rejects a batch while tokenizing, before any forward pass, so each item runs at most once.
    """
    try:
        return await call(items)
    except BadRequestError as error:
        if len(items) == 1:
            return [on_reject(error)]
    middle = len(items) // 2
    first_half = await bisect_rejected_batch(call, items[:middle], on_reject)
    second_half = await bisect_rejected_batch(call, items[middle:], on_reject)
    return first_half + second_half

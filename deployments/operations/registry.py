"""The registry that all operations share: the configured models, their deployments, the limits and the metrics."""

import time
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any, Protocol

from deployments.common.context import current_request
from deployments.common.errors import (
    BadRequestError,
    NotFoundError,
    RequestTooLargeError,
    ServiceError,
    UnavailableError,
)
from deployments.config.application import Config, UnavailableModel
from deployments.config.base import ModelConfig
from deployments.config.models.reranker import StagedConfig
from deployments.schemas.deployment import Deployment
from deployments.schemas.verification.messages import Verdict


class Observer(Protocol):
    """Implemented by `serving.metrics.RouterMetrics`."""

    def record_request(self, model: str, status: int, seconds: float) -> None: ...

    def record_decisions(self, model: str, verdicts: list[Verdict]) -> None: ...


class ModelRegistry:
    def __init__(self, config: Config, deployments: Mapping[str, Deployment[Any]], observer: Observer) -> None:
        self.models = config.models
        self.limits = config.limits
        self.deployments = deployments
        self.observer = observer
        self._aliases = {name: _collect_aliases(name, model) for name, model in config.models.items()}

    def resolve_model(self, requested_model: str | None, *kinds: str) -> str:
        """Return the configured name for a model name, Hub id or alias. The default is the first model of `kinds`.

        Raise if the model is unknown, ambiguous, unavailable, or not of one of `kinds`. No `kinds` allows any kind.
        """
        name = self._find_model(requested_model, kinds)
        model = self.models[name]
        if isinstance(model, UnavailableModel):
            error = UnavailableError(f"{name} is down: {model.reason}")
            error.model = name
            raise error
        return name

    def _find_model(self, requested_model: str | None, kinds: tuple[str, ...]) -> str:
        """Return the name of the first model of `kinds` that `requested_model` matches, even an unavailable one.

        None matches every model. Raise if there is no match, or if `kinds` is empty and the matches differ in kind.
        """
        candidates = [name for name, model in self.models.items() if not kinds or model.kind in kinds]
        if requested_model in self.models:
            if requested_model not in candidates:
                kind = self.models[requested_model].kind
                raise BadRequestError(f"model: {requested_model} is of kind {kind}; expected one of {candidates}")
            return requested_model
        if requested_model:
            matches = [name for name in candidates if requested_model.lower() in self._aliases[name]]
            if not matches:
                raise NotFoundError(f"model: {requested_model[:100]!r} is unknown; expected one of {candidates}")
        else:
            matches = candidates
            if not matches:
                raise NotFoundError(f"no {' or '.join(kinds)} is configured; the models are {list(self.models)}")
        if not kinds and len({self.models[name].kind for name in matches}) > 1:
            raise BadRequestError(f"model: {requested_model} is ambiguous; use one of {matches}")
        return matches[0]

    def get_input_limit(self, name: str) -> int:
        """Return the maximum number of documents or inputs in one request to the model `name`."""
        model = self.models[name]
        if not isinstance(model, StagedConfig):
            return getattr(model, "max_documents", None) or self.limits.inputs
        # The first stage scores every document, and the second at most `depth` of them.
        limit = min(self.limits.inputs, max(self.get_input_limit(model.shortlist), model.depth))
        rerank_limit = self.get_input_limit(model.rerank)
        return min(limit, rerank_limit) if rerank_limit < model.depth else limit

    def check_count_limit(self, items: Sized, field_name: str, limit: int | None = None) -> None:
        """Raise `RequestTooLargeError` if `items` is longer than `limit`, which defaults to `limits.inputs`."""
        limit = limit or self.limits.inputs
        if len(items) > limit:
            raise RequestTooLargeError(f"{field_name}: {len(items)} is over the limit of {limit} for one request")

    @contextmanager
    def observe_request(self, model: str) -> Iterator[None]:
        """Record the block's status and duration in the metrics, as one request to `model`."""
        start_time = time.monotonic()
        status = 200
        try:
            yield
        except BaseException as error:
            default_status = 500 if isinstance(error, Exception) else 499  # 499: the request was cancelled
            status = getattr(error, "status", default_status)
            current_request.get().counted = True
            raise
        finally:
            self.observer.record_request(model, status, time.monotonic() - start_time)

    def record_rejection(self, error: ServiceError) -> None:
        """Record a failed request in the metrics, unless `observe_request` has already recorded it."""
        if not current_request.get().counted:
            self.observer.record_request(error.model or "router", error.status, 0)


def _collect_aliases(name: str, model: ModelConfig) -> set[str]:
    """Return the lowercase aliases and Hub ids by which a request may select the model."""
    aliases = [
        *model.aliases,
        *(checkpoint.model for checkpoint in model.get_checkpoints(name).values()),
        getattr(model, "certa", None),
    ]
    return {alias.lower() for alias in aliases if alias}

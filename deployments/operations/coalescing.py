"""Coalesces small embedding requests into one call while their model is busy, since each call has a fixed cost."""

import asyncio
import contextvars
from typing import NamedTuple

from deployments.common.context import RequestContext, current_request
from deployments.common.errors import ServiceError
from deployments.config.base import Autoscaling
from deployments.schemas.deployment import Deployment
from deployments.schemas.embedding import EmbedderApi, Embeddings, EmbedRequest

_MAX_TEXTS_PER_REQUEST = 4
_MAX_CHARACTERS_PER_REQUEST = 400
_MAX_REQUESTS_PER_CALL = 256
_MAX_CALLS_PER_REPLICA = 2  # one running, and one in transit


class _QueuedRequest(NamedTuple):
    request: EmbedRequest
    context: RequestContext
    future: asyncio.Future[Embeddings | None]  # None: the caller must send the request by itself


class RequestCoalescer:
    def __init__(self, embedder: Deployment[EmbedderApi], autoscaling: Autoscaling | None) -> None:
        self._embedder = embedder
        # Serve's autoscaler counts calls, so coalescing would hide the load from it.
        self._is_enabled = autoscaling is None or autoscaling.max_replicas == 1
        self._running_call_count = 0
        self._queue: list[_QueuedRequest] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def embed(self, request: EmbedRequest) -> Embeddings:
        """Embed the request's texts. While the embedder is busy, a small request is queued and sent in a batch."""
        if not (self._is_enabled and _is_small(request)):
            return await self._embedder.remote.embed(request)
        if self._is_busy():
            future = asyncio.get_running_loop().create_future()
            self._queue.append(_QueuedRequest(request, current_request.get(), future))
            # A result of None means that the batched call failed, so send this request separately.
            return await future or await self._embedder.remote.embed(request)
        self._running_call_count += 1
        try:
            return await self._embedder.remote.embed(request)
        finally:
            self._finish_call()

    def _is_busy(self) -> bool:
        return self._running_call_count >= _MAX_CALLS_PER_REPLICA * max(self._embedder.state.replicas, 1)

    def _finish_call(self) -> None:
        """Decrement the running call count, and start batched calls for the queued requests."""
        self._running_call_count -= 1
        self._queue = [item for item in self._queue if not item.future.done()]
        while self._queue and not self._is_busy():
            self._running_call_count += 1
            # In an empty context, one client's disconnect does not cancel the call for the others.
            task = asyncio.create_task(self._send_batch(self._pop_batch()), context=contextvars.Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _pop_batch(self) -> list[_QueuedRequest]:
        """Dequeue the oldest request and those that have the same options."""
        options = _get_options(self._queue[0].request)
        batch = [item for item in self._queue[:_MAX_REQUESTS_PER_CALL] if _get_options(item.request) == options]
        futures = {item.future for item in batch}
        self._queue = [item for item in self._queue if item.future not in futures]
        return batch

    async def _send_batch(self, batch: list[_QueuedRequest]) -> None:
        """Embed all texts of `batch` in one call, and resolve each request's future with its rows.

        A 429 or 503 error is set on every future. Any other error resolves them to None, so each is sent separately.
        """
        current_request.set(batch[0].context)  # the oldest request has the earliest deadline
        texts = [text for item in batch for text in item.request.texts]
        try:
            embeddings = await self._embedder.remote.embed(batch[0].request.model_copy(update={"texts": texts}))
            start = 0
            for item in batch:
                end = start + len(item.request.texts)
                if not item.future.done():
                    item.future.set_result(embeddings.slice_rows(start, end))
                start = end
        except ServiceError as error:
            if error.status in (429, 503):  # any other error may be caused by one request, so each is sent again
                for item in batch:
                    if not item.future.done():
                        item.future.set_exception(type(error)(str(error)))
        finally:
            for item in batch:
                if not item.future.done():
                    item.future.set_result(None)
            self._finish_call()


def _is_small(request: EmbedRequest) -> bool:
    texts = request.texts
    return 0 < len(texts) <= _MAX_TEXTS_PER_REQUEST and sum(map(len, texts)) <= _MAX_CHARACTERS_PER_REQUEST


def _get_options(request: EmbedRequest) -> dict[str, object]:
    """Return the request's fields with `texts` and `model` set to None. Requests with equal options can be batched."""
    return {**request.__dict__, "texts": None, "model": None}

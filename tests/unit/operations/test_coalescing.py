"""The coalescing of small embedding requests, on a fake embedder."""

import asyncio

import numpy as np

from deployments.common.context import start_request
from deployments.common.errors import BadRequestError, OverloadedError
from deployments.config.base import Autoscaling
from deployments.operations.coalescing import RequestCoalescer
from deployments.schemas.embedding import Embeddings, EmbedRequest
from tests.support.fakes import FakeDeployment


class FakeEmbedder:
    """Once `released` is set, embeds each text as its numeric value. It truncates "7", and raises `error` for "bad"."""

    def __init__(self, error=None):
        self.calls = []
        self.released = asyncio.Event()
        self._error = error

    async def embed(self, request):
        self.calls.append(request.texts)
        await self.released.wait()
        if "bad" in request.texts:
            raise self._error
        truncated = [index for index, text in enumerate(request.texts) if text == "7"]
        return Embeddings(np.array([[float(text)] for text in request.texts]), [1] * len(request.texts), truncated)


async def start_requests(embedder, inputs, autoscaling=None):
    """Start one task for each text or `EmbedRequest` in `inputs`."""
    start_request(10)
    coalescer = RequestCoalescer(FakeDeployment(embedder), autoscaling)
    requests = [EmbedRequest(texts=[item]) if isinstance(item, str) else item for item in inputs]
    tasks = [asyncio.create_task(coalescer.embed(request)) for request in requests]
    await asyncio.sleep(0)
    return tasks


async def collect_results(embedder, tasks):
    embedder.released.set()
    return await asyncio.gather(*tasks, return_exceptions=True)


async def test_queued_requests_with_equal_options_share_one_call():
    embedder = FakeEmbedder()
    tasks = await start_requests(embedder, [*"1234", EmbedRequest(texts=["5"], max_length=9), *"67"])
    results = await collect_results(embedder, tasks)
    assert embedder.calls == [["1"], ["2"], ["3", "4", "6", "7"], ["5"]]
    assert [result.vectors.item() for result in results] == [1, 2, 3, 4, 5, 6, 7]
    assert [result.truncated for result in results] == [[], [], [], [], [], [], [0]]


async def test_bad_request_does_not_fail_coalesced_requests():
    embedder = FakeEmbedder(BadRequestError("bad"))
    *_, result, error = await collect_results(embedder, await start_requests(embedder, [*"123", "bad"]))
    assert result.vectors.item() == 3
    assert isinstance(error, BadRequestError)
    assert ["3", "bad"] in embedder.calls


async def test_overload_is_not_retried_per_request():
    embedder = FakeEmbedder(OverloadedError("full"))
    results = await collect_results(embedder, await start_requests(embedder, [*"123", "bad"]))
    assert [type(result) for result in results[2:]] == [OverloadedError] * 2
    assert len(embedder.calls) == 3


async def test_cancelled_request_is_not_sent():
    embedder = FakeEmbedder()
    tasks = await start_requests(embedder, "12345")
    tasks[2].cancel()
    results = await collect_results(embedder, tasks)
    assert results[4].vectors.item() == 5
    assert embedder.calls[2:] == [["4", "5"]]


async def test_autoscaling_disables_coalescing():
    embedder = FakeEmbedder()
    await collect_results(embedder, await start_requests(embedder, "123456", Autoscaling(max_replicas=3)))
    assert len(embedder.calls) == 6

"""The ingress deployment. Its HTTP routes and its handle methods call the same operations."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI
from pydantic import TypeAdapter
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.api.admission import AdmissionController
from deployments.api.app import build_http_app
from deployments.common.context import start_request
from deployments.common.errors import BadRequestError, ServiceError
from deployments.config.application import Config
from deployments.operations.registry import ModelRegistry
from deployments.operations.wiring import Operations
from deployments.schemas.answer import Answer, AnswerRequest
from deployments.schemas.beliefs import BeliefRequest
from deployments.schemas.classification import ClassifyRequest, Prediction
from deployments.schemas.embedding import EmbedRequest, SparseValue, TextsRequest
from deployments.schemas.generation.chat import ChatCompletion, ChatRequest
from deployments.schemas.generation.completion import CompletionRequest, TextCompletion
from deployments.schemas.model import DecodeRequest, TokenizeRequest, TokenSpan
from deployments.schemas.reranking import RerankRequest
from deployments.schemas.verification.messages import Verdict, Verdicts, VerifyMany, VerifyOne
from deployments.serving.background import start_periodic_task
from deployments.serving.client import DeploymentClient
from deployments.serving.metrics import RouterMetrics
from deployments.serving.status import StatusWatcher

_JSON_ADAPTER = TypeAdapter[Any](Any)


@serve.ingress()
class Router:
    """The ingress. Handle methods take and return built-in types, so a caller needs Ray but not this package."""

    async def __init__(self, config: Config, handles: dict[str, DeploymentHandle]) -> None:  # type: ignore[misc]
        replica_lost = asyncio.Event()
        metrics = RouterMetrics()
        clients = {name: DeploymentClient(name, handle, replica_lost) for name, handle in handles.items()}
        operations = Operations(config, ModelRegistry(config, clients, metrics))
        self._config = config
        self._operations = operations
        self._admission = AdmissionController(config.limits)
        watcher = StatusWatcher(serve.get_replica_context().app_name, clients, config.get_checkpoints(), replica_lost)
        self._periodic_tasks = [
            start_periodic_task(watcher.poll_status, 0.5),
            *(start_periodic_task(client.check_liveness, 0.5) for client in clients.values()),
            *(start_periodic_task(client.ensure_socket, 1) for client in clients.values()),
            start_periodic_task(operations.inspection.check_ledger, 2),
            start_periodic_task(partial(metrics.report_models, operations.inspection, operations.verification), 5),
            start_periodic_task(partial(metrics.report_tasks, operations.verification), 5),
        ]

    async def __del__(self) -> None:
        """Wait for the pending audits of served answers. Serve awaits this after it has drained the replica."""
        for cascade in self._operations.verification.cascades.values():
            await cascade.auditor.drain()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_http_app(self._config, self._operations, self._admission)

    async def invoke(self, name: str, payload: Any) -> Any:
        """Call the model `name` with the payload of `POST /models/{name}`."""
        with self._admit_request():
            return _to_builtin_types(await self._operations.invoke_handler(name, payload))

    async def embed(self, texts: str | list[str], **options: Any) -> list[list[float]]:
        with self._admit_request():
            result = await self._operations.embedding.embed(EmbedRequest.parse_request({"texts": texts, **options}))
            return result.vectors.tolist()

    async def embed_all(self, texts: str | list[str], **options: Any) -> list[list[list[float]]]:
        """Return each text's token embeddings, without pooling."""
        with self._admit_request():
            result = await self._operations.embedding.embed_all(TextsRequest.parse_request({"texts": texts, **options}))
            return [array.tolist() for array in result.arrays]

    async def embed_sparse(self, texts: str | list[str], **options: Any) -> list[list[SparseValue]]:
        with self._admit_request():
            return await self._operations.sparse_embedding.embed(
                TextsRequest.parse_request({"texts": texts, **options})
            )

    async def similarity(self, source: str, sentences: list[str], **options: Any) -> list[float]:
        """Return the cosine similarity of each sentence to `source`."""
        with self._admit_request():
            texts = [source, *TextsRequest.parse_request({"texts": sentences}).texts]
            return await self._operations.embedding.compute_similarity(
                TextsRequest.parse_request({**options, "texts": texts})
            )

    async def tokenize(
        self, inputs: str | list[str], model: str | None = None, **options: Any
    ) -> list[list[TokenSpan]]:
        with self._admit_request():
            return await self._operations.inspection.tokenize(
                model, TokenizeRequest.parse_request({"inputs": inputs, **options})
            )

    async def decode(self, ids: list[int] | list[list[int]], model: str | None = None, **options: Any) -> list[str]:
        with self._admit_request():
            return await self._operations.inspection.decode(model, DecodeRequest.parse_request({"ids": ids, **options}))

    async def rerank(self, query: str, documents: list[str], **options: Any) -> list[dict[str, Any]]:
        with self._admit_request():
            request = RerankRequest.parse_request({"query": query, "documents": documents, **options})
            result = await self._operations.reranking.rerank(request)
            truncated_indices = set(result.truncated)
            return [
                {**item, "truncated": item["index"] in truncated_indices}
                for item in result.rank_documents(request.top_n)
            ]

    async def classify(self, inputs: str | list[Any], **options: Any) -> list[list[Prediction]]:
        with self._admit_request():
            result = await self._operations.classification.classify(
                ClassifyRequest.parse_request({"inputs": inputs, **options})
            )
            return result.rank_labels()

    async def chat(self, messages: list[dict[str, Any]], **options: Any) -> ChatCompletion:
        with self._admit_request():
            return await self._operations.chat.complete(ChatRequest.parse_request({"messages": messages, **options}))

    async def chat_stream(self, messages: list[dict[str, Any]], **options: Any) -> AsyncIterator[ChatCompletion]:
        with self._admit_request():
            request = ChatRequest.parse_request({"messages": messages, **options})
            async with aclosing(self._operations.chat.stream(request, include_usage=True)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def complete(self, prompt: str | list[Any], **options: Any) -> TextCompletion:
        with self._admit_request():
            return await self._operations.completions.complete(
                CompletionRequest.parse_request({"prompt": prompt, **options})
            )

    async def complete_stream(self, prompt: str | list[Any], **options: Any) -> AsyncIterator[TextCompletion]:
        with self._admit_request():
            request = CompletionRequest.parse_request({"prompt": prompt, **options})
            async with aclosing(self._operations.completions.stream(request, include_usage=True)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def beliefs(self, narrative: str, **options: Any) -> dict[str, Any]:
        """Generate beliefs about a narrative of commits, as `POST /v1/beliefs` does."""
        with self._admit_request():
            result = await self._operations.beliefs.generate(
                BeliefRequest.parse_request({"narrative": narrative, **options})
            )
            return _to_builtin_types(result)

    async def verify(
        self, inputs: str | None = None, request_id: str | None = None, **options: Any
    ) -> Verdict | Verdicts:
        """Return the verdict for one prompt, or for each of `items`, as `POST /v1/verify` does."""
        with self._admit_request(request_id):
            request_type = VerifyOne if options.get("items") is None else VerifyMany
            return await self._operations.verification.verify(request_type.parse_request({"inputs": inputs, **options}))

    async def answer(self, query: str, documents: list[str], **options: Any) -> Answer:
        """Answer `query` from `documents`, and check each sentence against them."""
        with self._admit_request():
            request = AnswerRequest.parse_request({"query": query, "documents": documents, **options})
            return await self._operations.answer_query(request)

    @contextmanager
    def _admit_request(self, request_id: str | None = None) -> Iterator[None]:
        """Set the request's deadline, and count the request as in flight during the block.

        A `BadRequestError` is re-raised as `ValueError`, and any other `ServiceError` as `RuntimeError`.
        """
        start_request(self._config.limits.deadline_s, request_id)
        try:
            with self._admission.acquire_slot():
                yield
        except ServiceError as error:
            self._operations.registry.record_rejection(error)
            if isinstance(error, BadRequestError):
                raise ValueError(str(error)) from None
            raise RuntimeError(f"{error.code}: {error}") from None


def _to_builtin_types(result: Any) -> Any:
    """Return `result` with its pydantic models and numpy arrays converted to dicts and lists."""
    return _JSON_ADAPTER.dump_python(result, mode="json", fallback=lambda array: array.tolist())

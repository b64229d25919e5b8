"""Embedding."""

from collections.abc import Mapping

from deployments.common.context import current_request
from deployments.config.models.embedder import EmbedderConfig
from deployments.operations.coalescing import RequestCoalescer
from deployments.operations.registry import ModelRegistry
from deployments.schemas.deployment import Deployment
from deployments.schemas.embedding import EmbedderApi, Embeddings, EmbedRequest, RaggedArrays, TextsRequest


class Embedding:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._embedders: Mapping[str, Deployment[EmbedderApi]] = registry.deployments
        embedders = {name: model for name, model in registry.models.items() if isinstance(model, EmbedderConfig)}
        self._coalescers = {
            name: RequestCoalescer(registry.deployments[name], model.autoscaling) for name, model in embedders.items()
        }

    async def embed(self, request: EmbedRequest) -> Embeddings:
        name = self._registry.resolve_model(request.model, "embedder")
        self._registry.check_count_limit(request.texts, "inputs")
        with self._registry.observe_request(name):
            return await self._coalescers[name].embed(request)

    async def embed_all(self, request: TextsRequest) -> RaggedArrays:
        """Return each text's token embeddings, without pooling."""
        name = self._registry.resolve_model(request.model, "embedder")
        self._registry.check_count_limit(request.texts, "inputs")
        with self._registry.observe_request(name):
            return await self._embedders[name].remote.embed_all(request)

    async def compute_similarity(self, request: TextsRequest) -> list[float]:
        """Return the cosine similarity of the first text to each of the others."""
        result = await self.embed(EmbedRequest(**dict(request)))
        current_request.get().report_truncation(result.truncated)
        return (result.vectors[1:] @ result.vectors[0]).tolist()

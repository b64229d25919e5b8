"""Sparse embedding."""

from collections.abc import Mapping
from typing import Any

from deployments.common.context import current_request
from deployments.operations.registry import ModelRegistry
from deployments.schemas.base import RequestModel, Texts
from deployments.schemas.deployment import Deployment
from deployments.schemas.embedding import SparseEmbedderApi, SparseValue, TextsRequest


class SparseBody(RequestModel):
    inputs: Texts
    parameters: RequestModel = RequestModel()


class SparseEmbedding:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._embedders: Mapping[str, Deployment[SparseEmbedderApi]] = registry.deployments

    async def embed(self, request: TextsRequest) -> list[list[SparseValue]]:
        """Return each text's non-zero weights, with their vocabulary indices."""
        name = self._registry.resolve_model(request.model, "sparse-embedder")
        self._registry.check_count_limit(request.texts, "inputs")
        with self._registry.observe_request(name):
            result = await self._embedders[name].remote.embed_sparse(request)
        current_request.get().report_truncation(result.truncated)
        return [[{"index": int(index), "value": value} for index, value in array.T.tolist()] for array in result.arrays]

    async def handle_payload(self, model_name: str, payload: Any) -> list[list[SparseValue]]:
        """Handle `POST /models/{name}` for a sparse embedder."""
        body = SparseBody.parse_request(payload)
        return await self.embed(TextsRequest(texts=body.inputs, model=model_name))

"""Reranking, by one model or in two stages."""

from collections.abc import Mapping

import numpy as np

from deployments.common.concurrency import gather_or_cancel
from deployments.common.errors import ContextLengthError
from deployments.config.models.reranker import RERANKERS, StagedConfig
from deployments.operations.embedding import Embedding
from deployments.operations.registry import ModelRegistry
from deployments.schemas.deployment import Deployment
from deployments.schemas.embedding import EmbedRequest
from deployments.schemas.reranking import RerankerApi, RerankRequest, RerankResult


class Reranking:
    def __init__(self, registry: ModelRegistry, embedding: Embedding) -> None:
        self._registry = registry
        self._embedding = embedding
        self._rerankers: Mapping[str, Deployment[RerankerApi]] = registry.deployments

    async def rerank(self, request: RerankRequest) -> RerankResult:
        name = self._registry.resolve_model(request.model, *RERANKERS)
        model = self._registry.models[name]
        self._registry.check_count_limit(request.documents, "documents", getattr(model, "max_documents", None))
        with self._registry.observe_request(name):
            if isinstance(model, StagedConfig):
                return await self._rerank_in_two_stages(model, request)
            return await self._rerankers[name].remote.rerank(request)

    async def _rerank_in_two_stages(self, config: StagedConfig, request: RerankRequest) -> RerankResult:
        """Score all documents with `config.shortlist`, and rescore the top `config.depth` with `config.rerank`."""
        if len(request.documents) <= config.depth:
            return await self.rerank(request.model_copy(update={"model": config.rerank}))
        first_result = await self._score_first_stage(config.shortlist, request)
        order = np.argsort(-first_result.logits, kind="stable")
        shortlist = order[: config.depth]
        remainder = order[config.depth :]
        documents = [request.documents[index] for index in shortlist]
        second_result = await self.rerank(request.model_copy(update={"model": config.rerank, "documents": documents}))
        # The two models score on different scales, so shift the remainder to one logit below the shortlist's minimum.
        logits = (
            first_result.logits.astype(np.float64) - first_result.logits[remainder[0]] + second_result.logits.min() - 1
        )
        logits[shortlist] = second_result.logits
        truncated = {*first_result.truncated, *shortlist[second_result.truncated].tolist()}
        return RerankResult(logits, first_result.tokens + second_result.tokens, sorted(truncated))

    async def _score_first_stage(self, name: str, request: RerankRequest) -> RerankResult:
        """Score the documents with the model `name`. An embedder's score is the cosine similarity to the query."""
        kind = self._registry.models[name].kind
        if kind != "embedder":
            overrides = {"instruction": None, "system": None} if kind == "reranker" else {}
            return await self.rerank(request.model_copy(update={"model": name, **overrides}))
        query, documents = await gather_or_cancel(
            self._embedding.embed(EmbedRequest(texts=[request.query], model=name, input_type="query")),
            self._embedding.embed(
                EmbedRequest(texts=request.documents, model=name, input_type="document", truncate=request.truncate)
            ),
        )
        if query.truncated:
            raise ContextLengthError(
                f"query: longer than the {query.tokens} tokens that {name} accepts; a query is never truncated"
            )
        return RerankResult(documents.vectors @ query.vectors[0], query.tokens + documents.tokens, documents.truncated)

"""Beliefs about a narrative: runs the generator's passes, and counts their votes."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import cast

import numpy as np

from deployments.beliefs.aggregation import count_votes, merge_chunks
from deployments.beliefs.narrative import split_chunks
from deployments.beliefs.relevance import rerank_by_history
from deployments.common.errors import BadRequestError, NotFoundError, RequestTooLargeError, ServiceError
from deployments.operations.embedding import Embedding
from deployments.operations.registry import ModelRegistry
from deployments.schemas.beliefs import BeliefRequest, BeliefsResult, ChunkResult, MergeRequest
from deployments.schemas.deployment import Deployment
from deployments.schemas.embedding import EmbedRequest
from deployments.schemas.generation.interface import GeneratorApi

_INPUT_LIMIT_FACTOR = 16  # times `limits.inputs`: the maximum lines in a narrative, and beliefs in a merge


class Beliefs:
    def __init__(self, registry: ModelRegistry, embedding: Embedding) -> None:
        self._registry = registry
        self._embedding = embedding
        self._generators: Mapping[str, Deployment[GeneratorApi]] = registry.deployments

    async def generate(self, request: BeliefRequest) -> BeliefsResult:
        """Return each chunk's generated text or, with `mc_passes`, its beliefs and their votes."""
        model_name = self._registry.resolve_model(request.model, "generator")
        self._validate_request(request)
        chunks = split_chunks(request.narrative) if request.mode == "batch" else [request.narrative]
        self._registry.check_count_limit(chunks, "chunks of the narrative")
        options = request.model_copy(update={"narrative": ""})
        with self._registry.observe_request(model_name):
            texts_by_chunk = await self._generators[model_name].remote.generate_beliefs(chunks, options)

        response: BeliefsResult = {}
        results: list[ChunkResult]
        if request.mc_passes:
            embed = partial(self._embed_statements, response)
            beliefs_by_chunk = await count_votes(chunks, texts_by_chunk, embed)
            results = [{"mc_beliefs": beliefs, "mc_passes": request.mc_passes} for beliefs in beliefs_by_chunk]
            if request.mode == "batch":
                merged_beliefs = await merge_chunks(beliefs_by_chunk, embed)
                response["beliefs"] = await asyncio.to_thread(rerank_by_history, merged_beliefs, request.narrative)
        else:
            results = [{"generated_text": texts[0]} for texts in texts_by_chunk]
        if request.mode == "predict":
            return cast(BeliefsResult, results[0] | response)
        return {
            "total_chunks": len(chunks),
            "results": [{"chunk_index": index, **result} for index, result in enumerate(results)],
            **response,
        }

    async def merge(self, request: MergeRequest) -> BeliefsResult:
        """Merge the beliefs of several chunks into one ranked list."""
        beliefs = [belief for chunk in request.chunks for belief in chunk]
        self._registry.check_count_limit(beliefs, "beliefs", _INPUT_LIMIT_FACTOR * self._registry.limits.inputs)
        response: BeliefsResult = {}
        response["beliefs"] = await merge_chunks(request.chunks, partial(self._embed_statements, response))
        return response

    def _validate_request(self, request: BeliefRequest) -> None:
        """Raise if `mc_passes` or the narrative's line count is over its limit, or `predict` has no narrative."""
        limits = self._registry.limits
        if request.mc_passes > limits.mc_passes:
            raise BadRequestError(f"mc_passes: the limit is {limits.mc_passes}")
        if request.mode == "predict" and not request.narrative.strip():
            raise BadRequestError("the narrative is empty")
        max_line_count = _INPUT_LIMIT_FACTOR * limits.inputs
        if request.narrative.count("\n") > max_line_count:
            raise RequestTooLargeError(f"the narrative is over the limit of {max_line_count} lines")

    async def _embed_statements(self, response: BeliefsResult, statements: list[str]) -> np.ndarray | None:
        """Return the embeddings, or None if no embedder exists or the call fails, which sets `response["warning"]`."""
        batch_size = self._registry.limits.inputs
        try:
            batches = [
                await self._embedding.embed(EmbedRequest(texts=statements[start : start + batch_size]))
                for start in range(0, len(statements), batch_size)
            ]
        except NotFoundError:
            return None
        except ServiceError as error:  # the generated passes are expensive, so they are still returned
            response["warning"] = f"only statements with the same words were merged, since {error}"
            return None
        return np.concatenate([batch.vectors for batch in batches])

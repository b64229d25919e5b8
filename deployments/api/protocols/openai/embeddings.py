"""OpenAI's embeddings, with the fields that vLLM, Infinity, Jina and Voyage add."""

import base64
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from deployments.api.protocols import unsupported
from deployments.api.protocols.openai import OPENAI_OPTIONS
from deployments.api.protocols.vllm import VllmTruncation
from deployments.api.routing import ProtocolRouter, build_model_paths, get_path_model
from deployments.common.context import current_request
from deployments.operations.wiring import Operations
from deployments.schemas.base import (
    Count,
    Text,
    Texts,
    Truncate,
    TruncationReport,
    Usage,
    build_input_usage,
    build_truncation_report,
)
from deployments.schemas.embedding import EmbedRequest

# None uses the checkpoint's default side, and "none" rejects a text that is too long.
_TRUNCATION_SIDES: dict[Any, Truncate | None] = {
    True: None,
    "END": "end",
    "START": "start",
    False: "none",
    "NONE": "none",
}
_INPUT_TYPES: dict[str, Any] = {
    **dict.fromkeys(["query", "search_query", "retrieval.query"], "query"),
    **dict.fromkeys(["document", "passage", "search_document", "retrieval.passage"], "document"),
    "classification": "classification",
    **dict.fromkeys(["clustering", "separation"], "clustering"),
    "text-matching": None,
}


class EmbeddingsBody(VllmTruncation):
    unsupported = unsupported.EMBEDDINGS

    input: Texts
    model: Text | None = None
    encoding_format: Literal["float", "base64"] = Field(
        "float", validation_alias=AliasChoices("encoding_format", "embedding_type", "encoding_type")
    )
    dimensions: Count | Literal[0] = Field(0, validation_alias=AliasChoices("dimensions", "output_dimension"))
    prompt_name: Text | None = None
    input_type: Literal[tuple(_INPUT_TYPES)] | None = Field(None, validation_alias=AliasChoices("input_type", "task"))  # type: ignore[valid-type]
    truncate: bool | Literal["END", "START", "NONE"] = Field(
        True, validation_alias=AliasChoices("truncate", "truncation")
    )
    normalize: bool = Field(True, validation_alias=AliasChoices("normalize", "normalized", "use_activation"))
    user: Text | None = None


class EmbeddingItem(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TruncationReport):
    object: Literal["list"]
    data: list[EmbeddingItem]
    model: str
    usage: Usage


def create_router(operations: Operations) -> APIRouter:
    router = ProtocolRouter("embeddings", operations.registry, OPENAI_OPTIONS)

    @router.register_endpoint(
        "POST",
        ["/embeddings", *build_model_paths("/v1/embeddings")],
        name="embeddings",
        examples={"two": {"input": ["Paris is in France.", "Bananas are yellow."]}},
    )
    async def create_embeddings(request: Request, body: EmbeddingsBody) -> EmbeddingList:
        """Embed texts, in OpenAI's format"""
        model_name = operations.registry.resolve_model(get_path_model(request) or body.model, "embedder")
        embed_request = EmbedRequest(
            texts=body.input,
            model=model_name,
            max_length=body.max_length,
            truncate=body.get_truncation_side(_TRUNCATION_SIDES[body.truncate]),
            prompt_name=body.prompt_name,
            input_type=_INPUT_TYPES.get(body.input_type or ""),
            dimensions=body.dimensions or None,
            normalize=body.normalize,
        )
        result = await operations.embedding.embed(embed_request)
        current_request.get().report_truncation(result.truncated)
        vectors: Any = result.vectors
        if body.encoding_format == "base64":
            vectors = [base64.b64encode(vector).decode() for vector in vectors.astype("<f4")]
        items = [
            EmbeddingItem(object="embedding", index=index, embedding=vector) for index, vector in enumerate(vectors)
        ]
        return {
            "object": "list",
            "data": items,
            "model": model_name,
            "usage": build_input_usage(result.tokens),
            **build_truncation_report(result.truncated),
        }

    return router

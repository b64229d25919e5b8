"""Cohere's rerank API, versions 1 and 2. Jina and Infinity use the same format."""

import json
from typing import Any, NotRequired, cast

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field

from deployments.api.protocols import unsupported
from deployments.api.protocols.vllm import VllmTruncation
from deployments.api.routing import ProtocolRouter, RouteOptions
from deployments.common.context import current_request
from deployments.common.errors import BadRequestError, ServiceError
from deployments.config.models.reranker import RERANKERS
from deployments.operations.wiring import Operations
from deployments.schemas.base import (
    BoundedList,
    Count,
    Query,
    Text,
    TopN,
    TruncationReport,
    Usage,
    build_input_usage,
    build_truncation_report,
)
from deployments.schemas.reranking import RankedDocument, RerankRequest

RERANK_EXAMPLE = {
    "query": "What is the capital of France?",
    "documents": ["Bananas are yellow.", "Paris is its capital."],
}


class RerankBody(VllmTruncation):
    unsupported = unsupported.RERANK

    query: Query
    documents: BoundedList[Text | dict[str, Any]]
    model: Text | None = None
    top_n: TopN = Field(0, validation_alias=AliasChoices("top_n", "top_k"))
    instruction: Text | None = None
    rank_fields: list[Text] = Field([], max_length=64)
    return_documents: bool = False
    raw_scores: bool = False
    max_tokens_per_doc: Count | None = None
    truncation: bool = True
    use_activation: bool = Field(True, validation_alias=AliasChoices("use_activation", "activation"))
    user: Text | None = None


class RerankItem(RankedDocument):
    document: NotRequired[dict[str, Any] | str]


class RerankReply(TruncationReport):
    id: str
    model: str
    results: list[RerankItem]
    meta: dict[str, Any]
    usage: Usage


def format_cohere_error(error: ServiceError) -> dict[str, Any]:
    return {"id": current_request.get().request_id, "message": str(error), "detail": str(error)}  # `detail` is Jina's


def create_router(operations: Operations) -> APIRouter:
    options = RouteOptions(format_error=format_cohere_error, lenient_validation=True)
    router = ProtocolRouter("cohere", operations.registry, options)

    @router.register_endpoint(
        "POST", ["/v1/rerank", "/v2/rerank"], name="cohere_rerank", examples={"two": RERANK_EXAMPLE}
    )
    async def rerank_documents(request: Request, body: RerankBody) -> RerankReply:
        """Rerank documents, in Cohere's and Jina's format"""
        api_version = "2" if "/v2/" in request.scope["path"] else "1"
        return await handle_rerank(operations, body, body.model, api_version)

    return router


async def handle_rerank(
    operations: Operations, body: RerankBody, requested_model: str | None, api_version: str
) -> RerankReply:
    """Rerank `body.documents`, and return the response in Cohere's format."""
    registry = operations.registry
    model_name = registry.resolve_model(requested_model, *RERANKERS)
    registry.check_count_limit(body.documents, "documents", registry.get_input_limit(model_name))
    texts = [_extract_text(index, document, body.rank_fields) for index, document in enumerate(body.documents)]
    request = RerankRequest(
        query=body.query,
        documents=texts,
        model=model_name,
        instruction=body.instruction,
        max_tokens_per_doc=body.max_tokens_per_doc,
        max_length=body.max_length,
        truncate=body.get_truncation_side(None if body.truncation else "none"),
    )
    result = await operations.reranking.rerank(request)
    current_request.get().report_truncation(result.truncated)
    items = cast(list[RerankItem], result.rank_documents(body.top_n, raw=body.raw_scores or not body.use_activation))
    if body.return_documents:
        for item in items:
            document = body.documents[item["index"]]
            document_fields = document if isinstance(document, dict) else {}
            item["document"] = {"text": texts[item["index"]], **document_fields}
    return {
        "id": current_request.get().request_id,
        "model": model_name,
        "results": items,
        "meta": {"api_version": {"version": api_version}, "tokens": {"input_tokens": result.tokens}},
        "usage": build_input_usage(result.tokens),
        **build_truncation_report(result.truncated),
    }


def _extract_text(index: int, document: str | dict[str, Any], rank_fields: list[str]) -> str:
    """Return the text to score: a string document itself, or an object's `rank_fields` values, one per line."""
    if isinstance(document, str):
        return document
    field_names = list(dict.fromkeys(rank_fields)) or ["text"]
    values = [document[name] for name in field_names if document.get(name) is not None]
    if not values:
        raise BadRequestError(f"documents.{index}: it has none of the fields {field_names[:10]}; set rank_fields")
    return "\n".join(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values)

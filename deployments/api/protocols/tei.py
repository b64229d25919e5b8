"""The API of Text Embeddings Inference (TEI), with one base URL for each model: `/models/{name}`."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NotRequired

import numpy as np
from fastapi import APIRouter, Request
from pydantic import Discriminator, Tag
from starlette.responses import Response
from typing_extensions import TypedDict

from deployments.api.protocols import cohere
from deployments.api.routing import ProtocolRouter, RouteOptions, build_model_paths, get_path_model
from deployments.common.context import current_request
from deployments.common.errors import BadRequestError, ServiceError
from deployments.config.base import CheckpointConfig
from deployments.operations.wiring import Operations
from deployments.schemas.base import BoundedList, Count, Query, RequestModel, Text, Texts, TopN, Truncate
from deployments.schemas.embedding import EmbedRequest, SparseValue, TextsRequest
from deployments.schemas.model import DecodeRequest, TokenizeRequest, TokenSpan
from deployments.schemas.reranking import RerankRequest

_ERROR_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Overloaded"}
_TEXT_EXAMPLES = {"one": {"inputs": "Paris"}}
_RERANK_EXAMPLES = {
    "tei": {"query": cohere.RERANK_EXAMPLE["query"], "texts": cohere.RERANK_EXAMPLE["documents"]},
    "cohere": cohere.RERANK_EXAMPLE,
}


class TruncatingBody(RequestModel):
    truncate: bool = True  # as under TEI's --auto-truncate
    truncation_direction: Literal["Right", "Left", "right", "left"] | None = None

    @property
    def truncation_side(self) -> Truncate | None:
        """The side to truncate. "none" rejects a text that is too long, and None uses the checkpoint's default."""
        if not self.truncate:
            return "none"
        if self.truncation_direction is None:
            return None
        return "start" if self.truncation_direction.lower() == "left" else "end"


class InputsBody(TruncatingBody):
    inputs: Texts
    prompt_name: Text | None = None
    model: Text | None = None

    def to_request_fields(self, path_model: str | None) -> dict[str, Any]:
        """Return the fields of a `TextsRequest`. `path_model` overrides the body's model."""
        return {
            "texts": self.inputs,
            "model": path_model or self.model,
            "truncate": self.truncation_side,
            "prompt_name": self.prompt_name,
        }


class SimilarityInputs(RequestModel):
    source_sentence: Text
    sentences: BoundedList[Text]


class SimilarityParameters(TruncatingBody):
    prompt_name: Text | None = None


class SimilarityBody(RequestModel):
    inputs: SimilarityInputs
    parameters: SimilarityParameters = SimilarityParameters()


class EmbedBody(InputsBody):
    normalize: bool = True
    dimensions: Count | None = None
    encoding_format: Literal["float"] = "float"


class TextsBody(TruncatingBody):
    query: Query
    texts: BoundedList[Text]
    top_n: TopN = 0
    raw_scores: bool = False
    return_text: bool = False
    instruction: Text | None = None
    model: Text | None = None


def _select_rerank_schema(body: Any) -> str | None:
    """Return the tag of the `RerankBodyUnion` member that must validate `body`, or None if neither applies."""
    if not isinstance(body, dict):
        return None
    if body.get("documents") is not None:
        return "as Cohere"
    return "as TEI" if "texts" in body else None


RerankBodyUnion = Annotated[
    Annotated[TextsBody, Tag("as TEI")] | Annotated[cohere.RerankBody, Tag("as Cohere")],
    Discriminator(_select_rerank_schema, "protocol", "give texts, as for TEI, or documents, as for Cohere"),
]


class Rank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_dtype: str
    served_model_name: str
    model_type: dict[str, Any]
    max_concurrent_requests: int
    max_input_length: int
    max_batch_tokens: int
    max_batch_requests: None
    max_client_batch_size: int
    auto_truncate: bool
    tokenization_workers: int
    version: str


def _format_tei_error(error: ServiceError) -> dict[str, Any]:
    return {"error": str(error), "error_type": _ERROR_TYPES.get(error.status, "Validation")}


def _format_rerank_error(error: ServiceError) -> dict[str, Any]:
    """Return both TEI's and Cohere's error fields, since `/rerank` serves clients of both."""
    return _format_tei_error(error) | cohere.format_cohere_error(error)


TEI_OPTIONS = RouteOptions(format_error=_format_tei_error, lenient_validation=True)


def create_router(operations: Operations) -> APIRouter:
    router = ProtocolRouter("tei", operations.registry, TEI_OPTIONS)
    _register_embedding_endpoints(router, operations)
    _register_rerank_endpoint(router, operations)
    _register_inspection_endpoints(router, operations)
    return router


def _register_embedding_endpoints(router: ProtocolRouter, operations: Operations) -> None:
    @router.register_endpoint(
        "POST",
        [*build_model_paths("/embed"), "/"],
        name="embed",
        examples=_TEXT_EXAMPLES,
        response_model=list[list[float]],
    )
    async def embed_texts(request: Request, body: EmbedBody) -> np.ndarray:
        """Embed texts, in TEI's format"""
        fields = body.to_request_fields(get_path_model(request))
        embed_request = EmbedRequest(**fields, normalize=body.normalize, dimensions=body.dimensions)
        result = await operations.embedding.embed(embed_request)
        current_request.get().report_truncation(result.truncated)
        return result.vectors

    @router.register_endpoint(
        "POST", build_model_paths("/embed_all"), examples=_TEXT_EXAMPLES, response_model=list[list[list[float]]]
    )
    async def embed_all(request: Request, body: InputsBody) -> list[np.ndarray]:
        """Return a vector for each token"""
        fields = body.to_request_fields(get_path_model(request))
        result = await operations.embedding.embed_all(TextsRequest(**fields))
        current_request.get().report_truncation(result.truncated)
        return result.arrays

    @router.register_endpoint(
        "POST", build_model_paths("/embed_sparse"), examples=_TEXT_EXAMPLES, example_kind="sparse-embedder"
    )
    async def embed_sparse(request: Request, body: InputsBody) -> list[list[SparseValue]]:
        """Return a sparse vector for each text"""
        fields = body.to_request_fields(get_path_model(request))
        return await operations.sparse_embedding.embed(TextsRequest(**fields))

    @router.register_endpoint(
        "POST",
        build_model_paths("/similarity"),
        name="similarity",
        examples={"one": {"inputs": {"source_sentence": "Paris", "sentences": ["France", "Bananas"]}}},
    )
    async def compute_similarity(request: Request, body: SimilarityBody) -> list[float]:
        """Return the cosine similarity of each sentence to the source sentence"""
        texts_request = TextsRequest(
            texts=[body.inputs.source_sentence, *body.inputs.sentences],
            model=get_path_model(request),
            truncate=body.parameters.truncation_side,
            prompt_name=body.parameters.prompt_name,
        )
        return await operations.embedding.compute_similarity(texts_request)


def _register_rerank_endpoint(router: ProtocolRouter, operations: Operations) -> None:
    @router.register_endpoint(
        "POST",
        build_model_paths("/rerank"),
        name="rerank",
        options=replace(TEI_OPTIONS, format_error=_format_rerank_error),
        examples=_RERANK_EXAMPLES,
        example_kind="reranker",
    )
    async def rerank_documents(request: Request, body: RerankBodyUnion) -> list[Rank] | cohere.RerankReply:
        """Rerank `texts` in TEI's format, or `documents` in Infinity's"""
        requested_model = get_path_model(request) or body.model
        if isinstance(body, TextsBody):
            return await _handle_tei_rerank(operations, body, requested_model)
        return await _handle_infinity_rerank(operations, body, requested_model)


async def _handle_tei_rerank(operations: Operations, body: TextsBody, requested_model: str | None) -> list[Rank]:
    request = RerankRequest(
        query=body.query,
        documents=body.texts,
        model=requested_model,
        instruction=body.instruction,
        truncate=body.truncation_side,
    )
    result = await operations.reranking.rerank(request)
    current_request.get().report_truncation(result.truncated)
    ranked_documents = result.rank_documents(body.top_n, raw=body.raw_scores)
    ranks = [Rank(index=document["index"], score=document["relevance_score"]) for document in ranked_documents]
    if body.return_text:
        for rank in ranks:
            rank["text"] = body.texts[rank["index"]]
    return ranks


async def _handle_infinity_rerank(
    operations: Operations, body: cohere.RerankBody, requested_model: str | None
) -> cohere.RerankReply:
    """Rerank in Cohere's format, but return a string document as a string, as Infinity does."""
    response = await cohere.handle_rerank(operations, body, requested_model, api_version="1")
    if body.return_documents:
        for item in response["results"]:
            document = body.documents[item["index"]]
            if isinstance(document, str):
                item["document"] = document
    return response


def _register_inspection_endpoints(router: ProtocolRouter, operations: Operations) -> None:
    registry = operations.registry
    inspection = operations.inspection

    @router.register_endpoint("POST", build_model_paths("/tokenize"), name="tokenize", examples=_TEXT_EXAMPLES)
    async def tokenize_texts(request: Request, body: TokenizeRequest) -> list[list[TokenSpan]]:
        """Return each text's tokens, with byte offsets"""
        return await inspection.tokenize(get_path_model(request), body)

    @router.register_endpoint("POST", build_model_paths("/decode"), name="decode", examples={"one": {"ids": [300]}})
    async def decode_tokens(request: Request, body: DecodeRequest) -> list[str]:
        """Decode token ids to text"""
        return await inspection.decode(get_path_model(request), body)

    @router.register_endpoint("GET", build_model_paths("/info"), name="info")
    async def get_model_info(request: Request) -> Info:
        """Describe the model and its limits"""
        model_name = inspection.resolve_model_or_embedder(get_path_model(request))
        model_info = await inspection.get_info(model_name)
        config = registry.models[inspection.resolve_final_stage(model_name)]
        if "tei_model_type" not in model_info.details or not isinstance(config, CheckpointConfig):
            raise BadRequestError(f"model: {model_name} is of kind {config.kind}, which TEI does not serve")
        return {
            "model_id": config.model,
            "model_sha": config.revision,
            "model_dtype": model_info.dtype,
            "served_model_name": model_name,
            "model_type": model_info.details["tei_model_type"],
            "max_concurrent_requests": registry.limits.open_requests,
            "max_input_length": model_info.max_length,
            "max_batch_tokens": model_info.batch_tokens,
            "max_batch_requests": None,
            "max_client_batch_size": registry.get_input_limit(model_name),
            "auto_truncate": True,
            "tokenization_workers": model_info.threads,
            "version": request.app.version,
        }

    @router.register_endpoint(
        "GET", ["/models/{name:path}/health"], name="health", options=replace(TEI_OPTIONS, access="public")
    )
    async def check_model_health(request: Request) -> Response:
        """Respond with 200 if the model can serve requests, or else 503"""
        inspection.check_model_available(get_path_model(request))
        return Response()

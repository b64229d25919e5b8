"""The handlers behind `POST /models/{name}` and the handle's `invoke`, in the Inference Endpoints formats."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from deployments.operations.beliefs import Beliefs
from deployments.operations.embedding import Embedding
from deployments.operations.inspection import Inspection
from deployments.operations.reranking import Reranking
from deployments.operations.verification import Verification
from deployments.schemas.base import build_input_usage, build_truncation_report
from deployments.schemas.beliefs import BeliefRequest, BeliefsResult
from deployments.schemas.embedding import EmbedRequest
from deployments.schemas.handlers import (
    EmbedderBody,
    EmbedderResult,
    GeneratorBody,
    GeneratorInfo,
    LlmRerankerBody,
    LlmRerankerResult,
    Passages,
    RerankerBody,
    RerankerResult,
)
from deployments.schemas.reranking import RerankRequest
from deployments.schemas.verification.messages import Prompt, Verdict

Handler = Callable[[str, Any], Awaitable[Any]]  # takes a model name and an unvalidated payload


async def invoke_embedder(embedding: Embedding, model_name: str, payload: Any) -> EmbedderResult:
    body = EmbedderBody.parse_request(payload)
    result = await embedding.embed(EmbedRequest(texts=body.inputs, model=model_name, **dict(body.parameters)))
    return {"embeddings": result.vectors, **build_truncation_report(result.truncated)}


async def invoke_reranker(reranking: Reranking, model_name: str, payload: Any) -> RerankerResult:
    """Score a query's passages. The payload may nest both under `inputs`."""
    if _has_key(payload, "inputs"):
        inputs = RerankerBody.parse_request(payload).inputs
    else:
        inputs = Passages.parse_request(payload)
    result = await reranking.rerank(RerankRequest(query=inputs.query, documents=inputs.passages, model=model_name))
    return {"scores": result.scores, **build_truncation_report(result.truncated)}


async def invoke_llm_reranker(reranking: Reranking, model_name: str, payload: Any) -> LlmRerankerResult:
    body = LlmRerankerBody.parse_request(payload)
    request = RerankRequest(
        query=body.query, documents=body.docs, model=model_name, instruction=body.task, system=body.sys_prompt
    )
    result = await reranking.rerank(request)
    return {
        "object": "rerank.result",
        "model": model_name,
        "data": result.rank_documents(body.top_n),
        "usage": build_input_usage(result.tokens),
        **build_truncation_report(result.truncated),
    }


async def invoke_staged_reranker(
    reranking: Reranking, model_name: str, payload: Any
) -> RerankerResult | LlmRerankerResult:
    """Call a two-stage reranker, in the LLM reranker's format if `payload` has `docs`, or else in the reranker's."""
    if _has_key(payload, "docs"):
        return await invoke_llm_reranker(reranking, model_name, payload)
    return await invoke_reranker(reranking, model_name, payload)


async def invoke_generator(
    beliefs: Beliefs, inspection: Inspection, model_name: str, payload: Any
) -> BeliefsResult | GeneratorInfo:
    """Generate beliefs about `inputs`, or describe the model if `parameters.info` is set."""
    body = GeneratorBody.parse_request(payload)
    if body.parameters.info:
        model_info = await inspection.get_info(model_name)
        return GeneratorInfo(
            handler_version=version("appellate"),
            mc_dropout_available=model_info.details["dropout"] > 0,
            device=model_info.device,
        )
    options = body.parameters.model_dump(exclude={"info"})
    return await beliefs.generate(BeliefRequest(narrative=body.inputs, model=model_name, **options))


async def invoke_verifier(verification: Verification, model_name: str, payload: Any) -> Verdict:
    prompt = Prompt.parse_request({"inputs": payload} if isinstance(payload, str) else payload)
    [verdict] = await verification.verify_prompts([prompt], model_name)
    return verdict


def _has_key(payload: Any, key: str) -> bool:
    return isinstance(payload, dict) and key in payload

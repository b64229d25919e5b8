"""The native routes for health, checked answers, beliefs and `POST /models/{name}`."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Request, Response
from pydantic import SkipValidation
from typing_extensions import TypedDict

from deployments.api.protocols.cohere import RERANK_EXAMPLE
from deployments.api.responses import build_json_response
from deployments.api.routing import ProtocolRouter, RouteOptions, get_path_model
from deployments.operations.wiring import Operations
from deployments.schemas.answer import Answer, AnswerRequest
from deployments.schemas.beliefs import BeliefRequest, BeliefsResult, MergeRequest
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
from deployments.schemas.verification.messages import Prompt, Verdict

_EXAMPLE_NARRATIVE = "2026-03-02T10:00:00+01:00 1a2b3c4d Ana(a+c) :: Fix retry | ~net/client.py+4/-1@{retry}"
_EXAMPLE_BELIEF = {"statement": "Fixes are small.", "evidence": {"commits": ["1a2b3c4d"]}, "confidence": "high"}
_HANDLER_EXAMPLES = {
    "embedder": {"inputs": RERANK_EXAMPLE["documents"]},
    "reranker": {"inputs": {"query": RERANK_EXAMPLE["query"], "passages": RERANK_EXAMPLE["documents"]}},
    "llm-reranker": {"query": RERANK_EXAMPLE["query"], "docs": RERANK_EXAMPLE["documents"], "top_n": 1},
    "generator": {"inputs": _EXAMPLE_NARRATIVE, "parameters": {"max_new_tokens": 100}},
    "verifier": {"inputs": "Is Paris in France? Answer yes or no."},
}
# The schema depends on the model's kind, so this union is only documented, and the kind's handler validates the body.
HandlerBody = Annotated[
    SkipValidation[EmbedderBody | RerankerBody | Passages | LlmRerankerBody | GeneratorBody | Prompt | Any], Body()
]
HandlerResult = (
    EmbedderResult | RerankerResult | LlmRerankerResult | BeliefsResult | GeneratorInfo | Verdict | list[Any]
)


class DeploymentHealth(TypedDict):
    state: str
    replicas: int
    device: str | None
    reason: str | None


class Health(TypedDict):
    status: Literal["ok", "unavailable"]
    models: dict[str, DeploymentHealth]


def create_router(operations: Operations) -> APIRouter:
    router = ProtocolRouter("native", operations.registry)

    @router.register_endpoint(
        "GET", ["/health"], name="health", options=RouteOptions(access="public"), response_model=Health
    )
    async def get_health() -> Response:
        """Return the state of each deployment"""
        states = operations.inspection.get_states()
        models = {
            name: DeploymentHealth(state=state.name, replicas=state.replicas, device=state.device, reason=state.reason)
            for name, state in states.items()
        }
        if all(state.can_answer for state in states.values()):
            return build_json_response(Health(status="ok", models=models))
        return build_json_response(Health(status="unavailable", models=models), status=503)

    @router.register_endpoint("POST", ["/v1/answer"], name="checked_answer", examples={"two": RERANK_EXAMPLE})
    async def answer_query(body: AnswerRequest) -> Answer:
        """Answer a query from documents, and check each sentence against them"""
        return await operations.answer_query(body)

    @router.register_endpoint(
        "POST",
        ["/v1/beliefs"],
        examples={"passes": {"narrative": _EXAMPLE_NARRATIVE, "mc_passes": 2, "max_new_tokens": 100}},
    )
    async def generate_beliefs(body: BeliefRequest) -> BeliefsResult:
        """Generate beliefs about a narrative"""
        return await operations.beliefs.generate(body)

    @router.register_endpoint(
        "POST", ["/v1/beliefs/merge"], examples={"two": {"chunks": [[_EXAMPLE_BELIEF], [_EXAMPLE_BELIEF]]}}
    )
    async def merge_beliefs(body: MergeRequest) -> BeliefsResult:
        """Merge and rank the beliefs of several chunks"""
        return await operations.beliefs.merge(body)

    @router.register_endpoint("POST", ["/models/{name:path}"], name="handler", examples=_HANDLER_EXAMPLES)
    async def invoke_handler(request: Request, body: HandlerBody) -> HandlerResult:
        """Call a model, in the format of its kind's Inference Endpoints handler"""
        return await operations.invoke_handler(get_path_model(request), body)

    return router

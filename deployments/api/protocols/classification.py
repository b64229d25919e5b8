"""TEI's `/predict`, and the `/classify` of vLLM and Infinity."""

import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from deployments.api.protocols import tei, unsupported
from deployments.api.protocols.openai import OPENAI_OPTIONS
from deployments.api.protocols.vllm import VllmTruncation
from deployments.api.routing import ProtocolRouter, build_model_paths, get_path_model
from deployments.common.context import current_request
from deployments.config.models.classifier import ClassifierConfig
from deployments.operations.wiring import Operations
from deployments.schemas.base import (
    BoundedList,
    Text,
    Texts,
    TruncationReport,
    Usage,
    build_input_usage,
    build_truncation_report,
)
from deployments.schemas.classification import ClassificationResult, ClassifyRequest, Parts, Prediction

_EXAMPLE_TEXT = "I loved this film."


class PredictBody(tei.TruncatingBody):
    # As in TEI, a list of two texts is one pair, and a batch is a list of lists.
    inputs: Parts | BoundedList[Annotated[list[Text], Field(min_length=1, max_length=2)]]
    raw_scores: bool = False

    @property
    def is_batch(self) -> bool:
        """Whether `inputs` is a list of inputs, possibly empty, and not a single text or pair."""
        return not self.inputs or isinstance(self.inputs[0], list)


class ClassifyBody(VllmTruncation):
    unsupported = unsupported.POOLING

    input: Texts
    model: Text | None = None
    raw_scores: bool | None = None  # only Infinity has this field, so it also selects Infinity's response format
    use_activation: bool = Field(True, validation_alias=AliasChoices("use_activation", "activation"))
    user: Text | None = None


class VllmItem(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassifyReply(TruncationReport):
    id: str
    object: Literal["list", "classify"]
    created: int
    model: str
    data: list[VllmItem] | list[list[Prediction]]
    usage: Usage


def create_router(operations: Operations) -> APIRouter:
    registry = operations.registry
    router = ProtocolRouter("classification", registry)

    @router.register_endpoint(
        "POST",
        build_model_paths("/predict"),
        name="predict",
        options=tei.TEI_OPTIONS,
        examples={"one": {"inputs": _EXAMPLE_TEXT}},
        example_kind="classifier",
    )
    async def predict_labels(request: Request, body: PredictBody) -> list[Prediction] | list[list[Prediction]]:
        """Classify texts or text pairs, in TEI's format"""
        inputs: Any = body.inputs if body.is_batch else [body.inputs]
        classify_request = ClassifyRequest(
            inputs=inputs, model=get_path_model(request), truncate=body.truncation_side, raw_scores=body.raw_scores
        )
        result = await operations.classification.classify(classify_request)
        current_request.get().report_truncation(result.truncated)
        predictions = result.rank_labels()
        return predictions if body.is_batch else predictions[0]

    @router.register_endpoint(
        "POST",
        build_model_paths("/classify"),
        name="classify",
        options=OPENAI_OPTIONS,
        examples={"one": {"input": _EXAMPLE_TEXT}},
        example_kind="classifier",
    )
    async def classify_texts(request: Request, body: ClassifyBody) -> ClassifyReply:
        """Classify texts, in vLLM's or Infinity's format"""
        model_name = registry.resolve_model(get_path_model(request) or body.model, "classifier")
        classify_request = ClassifyRequest(
            inputs=[[text] for text in body.input],
            model=model_name,
            max_length=body.max_length,
            truncate=body.get_truncation_side(),
            raw_scores=bool(body.raw_scores) or not body.use_activation,
        )
        result = await operations.classification.classify(classify_request)
        current_request.get().report_truncation(result.truncated)
        config = registry.models[model_name]
        defaults_to_infinity = isinstance(config, ClassifierConfig) and config.classify_reply == "infinity"
        use_infinity_format = defaults_to_infinity or body.raw_scores is not None
        return {
            "id": current_request.get().request_id,
            "object": "classify" if use_infinity_format else "list",
            "created": int(time.time()),
            "model": model_name,
            "data": result.rank_labels() if use_infinity_format else _format_vllm_items(result),
            "usage": build_input_usage(result.tokens),
            **build_truncation_report(result.truncated),
        }

    return router


def _format_vllm_items(result: ClassificationResult) -> list[VllmItem]:
    return [
        VllmItem(index=index, label=result.labels[scores.index(max(scores))], probs=scores, num_classes=len(scores))
        for index, scores in enumerate(result.scores)
    ]

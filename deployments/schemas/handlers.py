"""The requests and results of `POST /models/{name}`, which follow each model's Inference Endpoints handler."""

from typing import Literal

from typing_extensions import TypedDict

from deployments.schemas.base import BoundedList, Count, Query, RequestModel, Text, Texts, TopN, TruncationReport, Usage
from deployments.schemas.beliefs import BeliefOptions
from deployments.schemas.embedding import Vectors
from deployments.schemas.reranking import RankedDocument


class EmbedderParameters(RequestModel):
    max_length: Count | None = None
    prompt_name: Text | None = None


class EmbedderBody(RequestModel):
    inputs: Texts
    parameters: EmbedderParameters = EmbedderParameters()


class Passages(RequestModel):
    query: Query
    passages: BoundedList[Text]


class RerankerBody(RequestModel):
    inputs: Passages
    parameters: RequestModel = RequestModel()


class LlmRerankerBody(RequestModel):
    query: Query
    docs: BoundedList[Text]
    top_n: TopN = 0
    sys_prompt: Text | None = None
    task: Text | None = None


class GeneratorParameters(BeliefOptions):
    info: bool = False


class GeneratorBody(RequestModel):
    inputs: Text = ""
    parameters: GeneratorParameters = GeneratorParameters()


class EmbedderResult(TruncationReport):
    embeddings: Vectors


class RerankerResult(TruncationReport):
    scores: list[float]


class LlmRerankerResult(TruncationReport):
    object: Literal["rerank.result"]
    model: str
    data: list[RankedDocument]
    usage: Usage


class GeneratorInfo(TypedDict):
    handler_version: str
    mc_dropout_available: bool
    device: str

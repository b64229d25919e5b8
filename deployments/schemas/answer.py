"""The request and result of /v1/answer."""

from pydantic import Field
from typing_extensions import TypedDict

from deployments.schemas.base import Alpha, BoundedList, Count, Query, RequestModel, Text, TopN
from deployments.schemas.reranking import RankedDocument
from deployments.schemas.verification.messages import Verdict


class AnswerRequest(RequestModel):
    query: Query
    documents: BoundedList[Text]
    top_n: TopN = 3
    alpha: Alpha | None = None
    min_relevance: float | None = Field(None, ge=0, le=1)
    max_tokens: Count | None = None
    model: Text | None = None  # the generator


class Claim(TypedDict):
    """One sentence of an answer. `passage`, `confidence` and `verdict` are null if it was not verified."""

    text: str
    source: int
    supported: bool
    passage: str | None
    confidence: float | None
    verdict: Verdict | None


class Answer(TypedDict):
    answer: str | None
    sources: list[RankedDocument]
    claims: list[Claim]
    finish_reason: str | None

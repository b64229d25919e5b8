"""Reranking: its request and its result."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from typing_extensions import TypedDict

from deployments.schemas.base import BoundedList, Count, Query, RequestModel, Text, TopN, Truncate


class RerankRequest(RequestModel):
    query: Query
    documents: BoundedList[Text]
    model: Text | None = None
    top_n: TopN = 0
    instruction: Text | None = None
    system: Text | None = None
    max_length: Count | None = None  # of a query and a document together
    max_tokens_per_doc: Count | None = None
    truncate: Truncate | None = None  # None uses the checkpoint's truncation_side

    @property
    def sizes(self) -> list[int]:
        """The character count of each document's prompt, including the query and instructions."""
        shared_length = len(self.query) + len(self.instruction or "") + len(self.system or "")
        return [shared_length + len(document) for document in self.documents]


class RankedDocument(TypedDict):
    index: int
    relevance_score: float


@dataclass
class RerankResult:
    logits: np.ndarray  # (documents,), in input order
    tokens: int
    truncated: list[int]

    @property
    def scores(self) -> list[float]:
        """The sigmoid of each logit."""
        return np.exp(-np.logaddexp(0, -self.logits.astype(np.float64))).tolist()

    def rank_documents(self, top_n: int = 0, *, raw: bool = False) -> list[RankedDocument]:
        """Return the `top_n` documents (0 for all) by descending score, ties in input order. `raw` returns logits."""
        scores = self.logits.tolist() if raw else self.scores
        order = np.argsort(-self.logits, kind="stable").tolist()
        return [{"index": index, "relevance_score": scores[index]} for index in order[: top_n or None]]


class RerankerApi(Protocol):
    """Implemented by `CrossEncoderModel` and `LlmRerankingModel`."""

    async def rerank(self, request: RerankRequest) -> RerankResult: ...

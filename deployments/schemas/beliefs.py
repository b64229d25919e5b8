"""The requests and the results of the beliefs routes."""

from typing import Literal

from pydantic import Field
from typing_extensions import TypedDict

from deployments.schemas.base import BoundedList, Count, RequestModel, Seed, Text


class BeliefOptions(RequestModel):
    mode: Literal["predict", "batch"] = "predict"
    mc_passes: int = Field(0, ge=0)
    max_new_tokens: Count = 400
    seed: Seed | None = None


class BeliefRequest(BeliefOptions):
    narrative: Text
    model: Text | None = None


class Evidence(RequestModel):
    commits: BoundedList[Text] = []
    files: BoundedList[Text] = []
    pattern: Text = ""


class Belief(RequestModel):
    statement: Text
    evidence: Evidence
    confidence: Literal["high", "medium", "low"]
    votes: int = 1
    agreement: float = 1
    interval: tuple[float, float] = (0, 1)
    citations_exist: bool = False


class MergeRequest(RequestModel):
    chunks: BoundedList[BoundedList[Belief]]


class RankedBelief(Belief):
    chunks: int  # the number of chunks that produced it
    recurred: bool  # it occurred in more than one pass or chunk
    matching_commits: int | None = None  # the number of commits that match its terms; None if it was not checked


class ChunkResult(TypedDict, total=False):
    chunk_index: int
    generated_text: str
    mc_beliefs: list[Belief]
    mc_passes: int


class BeliefsResult(ChunkResult, total=False):
    """With `mode=predict`, the keys of `ChunkResult`. With `mode=batch`, the keys below."""

    total_chunks: int
    results: list[ChunkResult]
    beliefs: list[RankedBelief]
    warning: str

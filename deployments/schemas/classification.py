"""Classification: its request, its result, and the classifier's interface."""

from dataclasses import dataclass
from typing import Annotated, Any, Protocol

from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from deployments.schemas.base import BoundedList, Count, RequestModel, Text, Truncate


def _wrap_string(item: Any) -> Any:
    """Wrap a single string in a list."""
    return [item] if isinstance(item, str) else item


# One text, or a pair such as a premise and a hypothesis.
Parts = Annotated[
    list[Text], Field(min_length=1, max_length=2), BeforeValidator(_wrap_string, json_schema_input_type=str | list[str])
]


class ClassifyRequest(RequestModel):
    inputs: Annotated[BoundedList[Parts], BeforeValidator(_wrap_string)]
    model: Text | None = None
    max_length: Count | None = None
    truncate: Truncate | None = None  # None uses the checkpoint's truncation_side
    raw_scores: bool = False


class Prediction(TypedDict):
    label: str
    score: float


@dataclass
class ClassificationResult:
    labels: list[str]
    scores: list[list[float]]  # for each input, in the order of `labels`
    tokens: int
    truncated: list[int]

    def rank_labels(self) -> list[list[Prediction]]:
        """Return each input's labels with their scores, by descending score."""
        rows = (sorted(zip(self.labels, row, strict=True), key=lambda pair: -pair[1]) for row in self.scores)
        return [[{"label": label, "score": score} for label, score in row] for row in rows]


class ClassifierApi(Protocol):
    """Implemented by `models.classification.ClassificationModel`."""

    async def classify(self, request: ClassifyRequest) -> ClassificationResult: ...

"""Verification: its requests and results."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, NotRequired, Protocol, Self

from pydantic import model_validator
from typing_extensions import TypedDict

from deployments.common.errors import ServiceError
from deployments.schemas.base import Alpha, BoundedList, Query, RequestModel, Text
from deployments.schemas.embedding import Vectors
from deployments.schemas.generation.chat import TextMessages
from deployments.schemas.verification.fingerprint import Fingerprint, LoadedModel, ModelFingerprint
from deployments.schemas.verification.task import TaskDefinition

Decision = str  # one of a task's labels, or YES or NO
# Stage names. Every other stage is named after its feature model.
QUANTIZED = "quantized"
WORDS = "words"
ENDPOINT = "endpoint"  # the `device` of a reference that is an HTTP endpoint
MarginThresholds = dict[Decision, float]  # the threshold of each decision that may be served
Role = Literal["stand_in", "reference"]
Reason = Literal[
    "below_threshold",
    "novel_input",
    "no_certificate",
    "stale_certificate",
    "drift",
    "overruled",
    "audit_unavailable",
    "non_finite",
    "stand_in_unavailable",
]
Status = Literal["in_force", "no_certificate", "stale_certificate", "drift", "audit_unavailable"]


class Prompt(RequestModel):
    """One question: a whole prompt, a conversation, or the fields of a task's template."""

    inputs: Query | None = None
    messages: TextMessages | None = None
    task: Text | None = None
    fields: dict[Text, Text] | None = None
    alpha: Alpha | None = None

    @model_validator(mode="after")
    def _validate_form(self) -> Self:
        if [self.inputs, self.messages, self.fields].count(None) != 2:
            raise ValueError("give exactly one of inputs, messages, or task with fields")
        return self

    @property
    def form(self) -> str:
        """The name of the field that holds the prompt."""
        if self.inputs:
            return "inputs"
        return "messages" if self.messages else "fields"

    @property
    def characters(self) -> int:
        """The character count of the caller's text, without the task's template."""
        texts = [
            self.inputs or "",
            *(message.content for message in self.messages or []),
            *(self.fields or {}).values(),
        ]
        return sum(map(len, texts))

    @property
    def text(self) -> str:
        """The caller's text without the task's template, which is the input of a learned stand-in model."""
        fields = [value for _, value in sorted((self.fields or {}).items())]
        return self.inputs or "\n".join([*fields, *(message.content for message in self.messages or [])])


class VerifyOne(Prompt):
    model: Text | None = None


class PromptBatch(RequestModel):
    items: BoundedList[Prompt]
    model: Text | None = None
    task: Text | None = None  # this and `alpha` apply to each item that has none
    alpha: Alpha | None = None

    def get_prompts(self) -> list[Prompt]:
        """Return the items, with the batch's `task` and `alpha` as their defaults."""
        return [
            item.model_copy(update={"task": item.task or self.task, "alpha": item.alpha or self.alpha})
            for item in self.items
        ]


class VerifyMany(PromptBatch):
    allow_partial: bool = False  # reply with status 200 even if some items have an error instead of a verdict
    wait_for_audits: bool = False  # reply only when this request's audits are done, and count each item's calls


class MeasureRequest(PromptBatch):
    definition: TaskDefinition | None = None  # of a task that is not loaded yet
    roles: list[Role] | None = None  # by default, each model that the verifier has


class Verdict(TypedDict):
    decision: Decision | None
    confidence: float
    margin: float | None
    threshold: float | None
    alpha: float
    escalate: bool
    served_by: Literal["learned", "quantized", "reference"]
    note: str
    quantized_decision: Decision | None
    reason: Reason | None
    task: str | None
    certificate_id: str | None
    stand_in: str | None  # the last stage that scored the prompt, whose margin and threshold these are
    stand_in_decision: Decision | None
    reference_calls: NotRequired[int]  # this and `audited` are present with `wait_for_audits`
    audited: NotRequired[bool]


class ItemError(TypedDict):
    error: str
    code: str
    reference_calls: NotRequired[int]
    audited: NotRequired[bool]


class Verdicts(TypedDict):
    results: list[Verdict | ItemError]


class ItemResult(NamedTuple):
    outcome: Verdict | ServiceError
    reference_calls: int = 0  # for its escalation and its audit, retries included
    is_audited: bool = False


class Measurement(TypedDict):
    """Both models' outputs on some prompts, from which `appellate calibrate` makes a certificate."""

    records: list[dict[str, str | float | bool | list[float] | None]]
    seconds: dict[Role, float]
    fingerprint: Fingerprint
    models: dict[Role, dict[str, str | int]]
    answer_tokens: dict[Decision, str] | None
    audit_rate: float
    model: str  # the verifier's name
    feature_models: list[str]  # the suggested ones; listed only for a request with no items


class FeaturesRequest(RequestModel):
    model: Text
    inputs: BoundedList[Text]


class Features(TypedDict):
    """An embedder's or classifier's output vectors, which are a learned stand-in's input features."""

    vectors: Vectors
    probe: list[float]
    max_length: int
    seconds: float


class ClassStatus(TypedDict):
    threshold: float | None
    coverage: float | None
    audits: int
    disagreements: int
    evidence: float
    alarmed: bool


class MissRateStatus(TypedDict):
    max_miss_rate: float
    audits: int
    misses: int
    alarmed: bool


class LevelStatus(TypedDict):
    alpha: float
    stand_ins: list[str]
    bounds: dict[str, ClassStatus]  # by label, or under * for one bound over all labels
    miss_rates: dict[str, MissRateStatus]  # by label
    YES: NotRequired[ClassStatus]
    NO: NotRequired[ClassStatus]


class TaskStatus(TypedDict):
    model: str
    task: str
    fields: list[str]
    labels: list[str] | None
    definition: TaskDefinition | None  # of a task that was loaded, and is not in the config
    answer_tokens: dict[Decision, str] | None
    status: Status
    detail: str | None
    certificate_id: str | None
    reference_id: str | None  # changes with the reference model, its URL or the task's prompt
    audit_rate: float
    has_miss_rate_bound: bool
    levels: list[LevelStatus]


class LabelPrediction(NamedTuple):
    """One model's answer to one prompt. It has no decision if the output was not finite, or was no label."""

    decision: Decision | None = None
    margin: float = math.nan  # the log odds of the decision against all other labels
    probabilities: list[float] | None = None  # of each of the task's decisions, where the model gives them
    error: ServiceError | None = None  # why an endpoint gave no decision for this prompt
    call_count: int = 0  # HTTP requests sent to an endpoint for this prompt, retries included

    @classmethod
    def from_signed_margin(cls, margin: float) -> "LabelPrediction":
        """Build a YES/NO prediction from the YES logit minus the NO logit. A non-finite `margin` gives no decision."""
        if not math.isfinite(margin):
            return cls()
        yes_probability = (1 + math.tanh(margin / 2)) / 2  # the sigmoid, in a form that cannot overflow
        return cls("YES" if margin >= 0 else "NO", abs(margin), [yes_probability, 1 - yes_probability])


@dataclass
class PredictionBatch:
    predictions: list[LabelPrediction]
    model: LoadedModel  # of the replica that answered, since its replacement may load a different model
    exact: bool = True  # whether each margin equals its prompt's unbatched margin

    @property
    def signed_margins(self) -> list[float]:
        """For each YES/NO prompt, its YES logit minus its NO logit."""
        return [
            -prediction.margin if prediction.decision == "NO" else prediction.margin for prediction in self.predictions
        ]


class LabelScorerApi(Protocol):
    """A verifier's quantized stand-in model or its reference model. Implemented by `LabelScoringModel`."""

    async def score_prompts(
        self,
        prompts: list[Prompt],
        definitions: dict[str, TaskDefinition] | None = None,
        thresholds: list[MarginThresholds] | None = None,
    ) -> PredictionBatch:
        """Return a prediction per prompt. `definitions` has the tasks that are not YES/NO tasks of the config.

        With `thresholds`, batching may change a logit margin, but never across zero or across the prompt's threshold.
        """

    async def get_fingerprint(self, task: str) -> ModelFingerprint: ...

    async def describe(self) -> dict[str, str | int]:
        """Return the model's name, device and other details for a calibration report."""

"""What a caller gives the pipeline: options, rows, and a `Measurer` that runs the models."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from deployments.cascade.calibration.run import ALPHAS, Run
from deployments.cascade.stats.miss_rate import DEFAULT_MISS_RATE_OPTIONS, MissRateOptions
from deployments.cascade.tasks import hash_prompt
from deployments.common.errors import BillingError, ContextLengthError, NoLabelError, PromptRefusedError, ServiceError
from deployments.schemas.verification.certificate import FeatureModel
from deployments.schemas.verification.fingerprint import Fingerprint
from deployments.schemas.verification.messages import Decision, LabelPrediction, Prompt, Role
from deployments.schemas.verification.task import TaskDefinition


@dataclass(frozen=True)
class CalibrationOptions:
    alphas: tuple[float, ...] = ALPHAS  # in ascending order
    per_label: bool = False
    group_column: str | None = None  # if set, one row of each `InputRow.group` is used
    feature_models: tuple[str, ...] = ()  # the embedders and classifiers to train heads on
    miss_rate_options: MissRateOptions = DEFAULT_MISS_RATE_OPTIONS
    retry_delays_s: tuple[float, ...] = (0.5, 2, 5)  # between consecutive attempts that return no result


@dataclass(frozen=True)
class InputRow:
    line: int  # unique; identifies the row in reports
    prompt: Prompt
    group: str = ""
    gold: Decision | None = None
    precomputed_answer: Decision | None = None  # the reference's answer, if the caller already has it

    @cached_property
    def prompt_hash(self) -> str:
        return hash_prompt(self.prompt)


@dataclass(frozen=True)
class TaskContext:
    """The task, and the models that answer it, before any prompt is measured."""

    task: str
    labels: list[str] | None
    definition: TaskDefinition | None
    answer_tokens: dict[Decision, str] | None
    audit_rate: float
    fingerprint: Fingerprint
    models: dict[str, dict[str, Any]]  # by role

    def create_run(self, rows: list[InputRow], group_column: str | None, snapshot: str | None) -> Run:
        """Return a `Run` with empty `seconds_per_row`. `snapshot` is the model version in the reference's replies."""
        reference = self.fingerprint.reference.model_copy(update={"snapshot": snapshot})
        return Run(
            task=self.task,
            labels=self.labels,
            definition=self.definition,
            answer_tokens=self.answer_tokens,
            audit_rate=self.audit_rate,
            fingerprint=self.fingerprint.model_copy(update={"reference": reference}),
            models=self.models,
            seconds_per_row={},
            group_column=group_column,
            prompt_forms=sorted({row.prompt.form for row in rows}),
        )


class PromptResult(NamedTuple):
    prediction: LabelPrediction  # has either `decision` or `error`
    seconds: float = 0
    fingerprint: Fingerprint | None = None  # taken after the call; None if no model ran


def create_item_error(code: str, message: str) -> ServiceError:
    """Rebuild one prompt's error from its serialized form, with its own type where the pipeline depends on it."""
    error_types = {
        error_type.code: error_type
        for error_type in (ContextLengthError, PromptRefusedError, NoLabelError, BillingError)
    }
    error = error_types.get(code, ServiceError)(message)
    error.code = code
    return error


class FeatureResult(NamedTuple):
    vector: list[float]
    seconds: float
    model: FeatureModel


class Measurer(Protocol):
    """Runs the task's models. Each method yields one result for each input, in order, in batches of its own choice."""

    def measure_prompts(self, prompts: list[Prompt], role: Role) -> Iterator[list[PromptResult]]:
        """Yield batches of results. A failed prompt has an `error`; a whole failed batch raises `ServiceError`."""

    def measure_features(self, texts: list[str], model_name: str) -> Iterator[list[FeatureResult | ServiceError]]:
        """Yield batches of feature vectors, with an error in place of each text that the model cannot read."""

"""The config of `kind: verifier`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    HttpUrl,
    InstanceOf,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from deployments.config.base import CheckpointConfig, ModelConfig, Name, Quantization, Section
from deployments.config.files import Raw, resolve_local_path
from deployments.config.published import read_published_settings
from deployments.config.suitability import require_generation_head
from deployments.schemas.verification.certificate import Certificate, read_certificate, read_weights
from deployments.schemas.verification.fingerprint import ANY_TASK
from deployments.schemas.verification.task import TaskDefinition


class Answers(Section):
    positive: str = "YES"
    negative: str = "NO"


class LabelScorerConfig(CheckpointConfig):
    """A verifier's cheap stand-in model or its reference model: a language model whose logits select a label."""

    quantization: Quantization = "none"

    def validate_checkpoint(self, hf_config: Raw) -> None:
        require_generation_head(hf_config)

    @property
    def source(self) -> str:
        """A string that identifies the checkpoint and its precision."""
        return f"{self.model} {self.revision} {self.dtype} {self.quantization}"

    @property
    def needs_fixed_threads(self) -> bool:
        # The thread count changes the order of summation, and 16-bit or 8-bit rounding amplifies the difference.
        return self.dtype not in (None, "float32") or self.quantization in ("int8", "w8a8", "w7a8")

    @model_validator(mode="after")
    def _validate_dtype(self) -> Self:
        if self.quantization == "w7a8" and self.dtype not in (None, "float32"):
            raise ValueError("w7a8 needs dtype float32")
        return self


class EndpointConfig(Section):
    """An OpenAI-compatible chat endpoint that serves as the reference model. The routers call it directly."""

    endpoint: HttpUrl
    model: str = Field(min_length=1)
    api_key_env: str | None = None
    concurrency: PositiveInt = 8  # the maximum number of requests in flight from each router
    timeout_s: PositiveFloat = 60  # the wait for one reply; the request stays open longer, and a retry joins it
    extra_body: dict[str, JsonValue] = {}  # merged into each request; null removes a key

    @property
    def source(self) -> str:
        """A string that identifies the endpoint's model."""
        return f"endpoint {self.model}"


class TaskConfig(TaskDefinition):
    answers: Answers | None = None
    certificate: Certificate | None = None
    weights: InstanceOf[bytes] | None = Field(None, repr=False)  # read from the certificate's directory

    @property
    def definition(self) -> TaskDefinition:
        return TaskDefinition(template=self.template, labels=self.labels, chat=self.chat)

    @model_validator(mode="after")
    def _validate_answers(self) -> Self:
        if self.labels and self.answers:
            raise ValueError("set labels or answers, not both")
        return self


class AuditConfig(Section):
    rate: float = Field(0.02, ge=0, le=1)
    max_backlog: PositiveInt = 256
    max_lost_share: float = Field(0.1, ge=0, lt=1)
    timeout_s: PositiveFloat = 300


def _is_endpoint(reference: Any) -> bool:
    """Return whether a reference model's config, validated or not, names an HTTP endpoint and not a checkpoint."""
    return isinstance(reference, EndpointConfig) or (isinstance(reference, dict) and "endpoint" in reference)


def _get_reference_tag(reference: Any) -> str:
    """Return the tag of the union member that pydantic should validate `reference` against."""
    return "as endpoint" if _is_endpoint(reference) else "as checkpoint"


class VerifierConfig(ModelConfig):
    kind: Literal["verifier"] = "verifier"
    certa: str | None = None
    certa_revision: str | None = None
    stand_in: LabelScorerConfig | None = None
    reference: Annotated[
        Annotated[LabelScorerConfig, Tag("as checkpoint")] | Annotated[EndpointConfig, Tag("as endpoint")],
        Discriminator(_get_reference_tag),
    ]
    answers: Answers = Answers()
    default_alpha: float = Field(0.05, gt=0, lt=1)
    tasks: dict[Name, TaskConfig] = {}
    default_task: str | None = None
    accept_unfingerprinted: list[str] = []
    audit: AuditConfig = AuditConfig()
    decision_log: bool = False

    @model_validator(mode="after")
    def _validate_reference_and_default_task(self) -> Self:
        if isinstance(self.reference, LabelScorerConfig) and self.reference.quantization != "none":
            raise ValueError("reference.quantization: the reference runs at full precision")
        if self.default_task is not None and self.default_task not in self.tasks:
            raise ValueError(f"default_task: must be one of the tasks {list(self.tasks)}")
        return self

    @classmethod
    def resolve_files(cls, raw: Raw, config_directory: Path) -> Raw:
        """Return `raw` with local paths made absolute, certificates read, and the `certa` repository's defaults."""
        raw = {
            key: value if _is_endpoint(value) else resolve_local_path(value, config_directory)
            for key, value in resolve_local_path(raw, config_directory, "certa").items()
        }
        if isinstance(raw.get("tasks"), dict):
            raw["tasks"] = {name: _resolve_certificate(task, config_directory) for name, task in raw["tasks"].items()}
        if isinstance(raw.get("certa"), str):
            for key, default in read_published_settings(raw["certa"], raw.get("certa_revision")).items():
                value = raw.get(key, default)
                raw[key] = {**default, **value} if isinstance(value, dict) else value
        return raw

    def get_checkpoints(self, name: str) -> dict[str, CheckpointConfig]:
        models = {name: self.stand_in, get_reference_name(name): self.reference}
        return {deployment: model for deployment, model in models.items() if isinstance(model, LabelScorerConfig)}

    def pin_checkpoints(self) -> Self:
        pinned = {role: model.pin_revision() for role, model in self if isinstance(model, LabelScorerConfig)}
        return self.model_copy(update=pinned)

    def get_answers(self, task: str | None) -> Answers:
        """Return the task's positive and negative answer words, which default to the verifier's."""
        task_answers = self.tasks[task].answers if task in self.tasks else None
        return task_answers or self.answers

    def get_yes_no_tasks(self) -> dict[str, TaskDefinition]:
        """Return the YES/NO tasks, and an empty definition under `ANY_TASK`. A replica loads these at start-up.

        Any other task's definition is sent with each call.
        """
        return {ANY_TASK: TaskDefinition(), **{name: task for name, task in self.tasks.items() if not task.labels}}

    def get_answer_tokens(self, task: str) -> dict[str, str]:
        """Return the task's answer word for each of the decisions YES and NO."""
        answers = self.get_answers(task)
        return {"YES": answers.positive, "NO": answers.negative}


def get_reference_name(verifier: str) -> str:
    """Return the deployment name of the verifier's reference model."""
    return f"{verifier}-reference"


def _resolve_certificate(task: Any, config_directory: Path) -> Any:
    """Return the unvalidated `task` with the certificate's path replaced by the parsed file, and `weights` added."""
    if not isinstance(task, dict) or not isinstance(task.get("certificate"), str):
        return task
    path = config_directory / Path(task["certificate"]).expanduser()
    certificate = read_certificate(path)
    return {**task, "certificate": certificate, "weights": read_weights(certificate, path.parent)}

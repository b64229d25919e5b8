"""The certificate file.

Format 1 is CERTA's published layout with additional keys. Format 2 has any labels and a chain of stages. Format 3 is
format 2 with novelty gates; it has its own version so that a release that would ignore the gates refuses it.
"""

import hashlib
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from deployments.common.errors import SetupError, format_validation_errors
from deployments.schemas.verification.fingerprint import Fingerprint, hash_json
from deployments.schemas.verification.messages import QUANTIZED, WORDS, Decision
from deployments.schemas.verification.task import YES_NO, Labels, TaskDefinition

CERTIFICATE_FILE = "certa_thresholds.json"
SKETCH_PATTERN = r"^-?[0-9]{1,9}( -?[0-9]{1,9}){511}$"  # see cascade/stats/overlap.py
WEIGHTS_FILE = "stand_ins.safetensors"
MAX_WEIGHT_BYTES = 16 << 20
POOLED = "*"  # the name of a single bound over all labels

MissRates = dict[Decision, Annotated[float, Field(gt=0, lt=1)]]


class _ExtensibleModel(BaseModel):
    """Preserves unknown keys, which serving does not read."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class Thresholds(_ExtensibleModel):
    tau_yes: float | None = Field(ge=0)
    tau_no: float | None = Field(ge=0)
    cov_yes_pct: float | None = None
    cov_no_pct: float | None = None
    tested_yes: int = 0
    tested_no: int = 0
    max_miss_rates: MissRates = {}

    def to_policy(self) -> "Policy":
        """Convert these format 1 YES/NO thresholds to a policy whose only stage is the quantized stand-in model."""
        taus = {"YES": self.tau_yes, "NO": self.tau_no}
        percentages = {"YES": self.cov_yes_pct, "NO": self.cov_no_pct}
        thresholds = {label: tau for label, tau in taus.items() if tau is not None}
        return Policy(
            stages=[StageThresholds(name=QUANTIZED, thresholds=thresholds)],
            coverage={label: percentage / 100 for label, percentage in percentages.items() if percentage is not None},
            max_miss_rates=self.max_miss_rates,
        )


class StageThresholds(_ExtensibleModel):
    name: str
    thresholds: dict[Decision, float]  # a label that has none is never served by this stage


class Policy(_ExtensibleModel):
    """The stages at one alpha. They run in order, until a margin reaches its threshold."""

    stages: list[StageThresholds]
    coverage: dict[str, float] = {}  # by label, or under POOLED
    # By label: the bound on the share of the reference's rows of that label that a stand-in serves as another label.
    max_miss_rates: MissRates = {}


class Level(_ExtensibleModel):
    class_conditional: Thresholds | None = None  # format 1
    chain: Policy | None = None  # formats 2 and 3


class FeatureModel(_ExtensibleModel):
    """An embedder or a classifier whose output a learned head reads."""

    max_length: int = Field(ge=1)
    probe: list[float] = Field(min_length=1)  # its output on a fixed text


class Learned(_ExtensibleModel):
    """Describes the linear heads in the weights file. A head is named WORDS, or after its feature model."""

    model_config = ConfigDict(serialize_by_alias=True)

    weights_sha256: str
    # A longer text may be too long for the reference, so it skips the learned stages. The alias is the stored key.
    max_characters: int = Field(alias="most_characters")
    feature_models: dict[str, FeatureModel]
    stages: dict[str, dict[str, float]]  # for each learned stage, the coefficient of each head's logits


class Calibration(_ExtensibleModel):
    delta: float
    seed: int
    rows: int
    rows_digest: str
    group_column: str | None = None
    rows_sketch: str | None = Field(None, pattern=SKETCH_PATTERN)
    prompt_forms: list[str] | None = None  # which of `inputs`, `messages` and `fields` the rows used


class Certificate(_ExtensibleModel):
    format_version: Literal[1, 2, 3] | None = None  # a published file has none
    task: str | None = None
    method: str | None = None
    base_model: str | None = None
    answer_tokens: dict[Literal["YES", "NO"], str] | None = Field(None, min_length=2)
    labels: Labels | None = None
    pooled: bool = False
    definition: TaskDefinition | None = None  # of a task that is in no config
    learned: Learned | None = None
    novelty_thresholds: dict[str, float] = {}  # format 3: by learned stage, the lowest familiarity score that it serves
    alpha: dict[str, Level] = Field(min_length=1)
    calibration: Calibration | None = None
    fingerprint: Fingerprint | None = None

    @field_validator("alpha")
    @classmethod
    def _validate_alpha_keys(cls, levels: dict[str, Level]) -> dict[str, Level]:
        if not all(0 < float(key) < 1 for key in levels) or len({float(key) for key in levels}) < len(levels):
            raise ValueError("each key must be a different number between 0 and 1")
        return levels

    @model_validator(mode="after")
    def _validate_layout(self) -> Self:
        """Raise `ValueError` unless the fields match `format_version`, and `definition` has the same labels."""
        layout = "chain" if self.is_chain else "class_conditional"
        if not all(getattr(level, layout) for level in self.alpha.values()):
            raise ValueError(f"alpha: each level needs {layout}")
        if not self.is_chain and (self.labels or self.pooled or self.learned or not self.answer_tokens):
            raise ValueError("format 1 requires answer_tokens, and cannot have labels, pooled or learned")
        if self.definition and self.definition.labels != self.labels:
            raise ValueError("definition: its labels differ from the certificate's labels")
        return self

    @model_validator(mode="after")
    def _validate_stages(self) -> Self:
        """Raise if a stage lacks its definition, novelty threshold or fingerprint, or a label is unknown."""
        mixes = self.learned.stages if self.learned else {}
        head_names = {WORDS, *self.learned.feature_models} if self.learned else set()
        defined_stages = {name for name, mix in mixes.items() if mix and mix.keys() <= head_names}
        if undefined_stages := self.stage_names - defined_stages - {QUANTIZED}:
            raise ValueError(f"learned: the stage {min(undefined_stages)} is not defined")
        gated_stages = set(mixes) if self.format_version == 3 else set()
        if set(self.novelty_thresholds) != gated_stages:
            raise ValueError("novelty_thresholds: format 3 needs one for each learned stage; other formats have none")
        bounded_labels = {label for policy in self.policies.values() for label in policy.max_miss_rates}
        if unknown_labels := bounded_labels - set(self.decisions):
            raise ValueError(f"max_miss_rates: unknown label {min(unknown_labels)!r}")
        if self.fingerprint and not self.fingerprint.stand_in and QUANTIZED in self.stage_names:
            raise ValueError("fingerprint: stand_in is required for the quantized stage")
        return self

    @property
    def is_chain(self) -> bool:
        """Whether this is format 2 or 3, with a chain of stand-in models for each alpha, and not format 1."""
        return self.format_version not in (None, 1)

    @property
    def decisions(self) -> list[Decision]:
        return self.labels or list(YES_NO)

    @cached_property
    def levels(self) -> dict[float, Thresholds]:
        """The format 1 YES/NO thresholds of each calibrated alpha (error bound), by ascending alpha."""
        levels = self._sort_levels()
        return {alpha: level.class_conditional for alpha, level in levels.items() if level.class_conditional}

    @cached_property
    def policies(self) -> dict[float, Policy]:
        """The stand-in stages and thresholds of each calibrated alpha, in any format, by ascending alpha."""
        if not self.is_chain:
            return {alpha: thresholds.to_policy() for alpha, thresholds in self.levels.items()}
        return {alpha: level.chain for alpha, level in self._sort_levels().items() if level.chain}

    @property
    def stage_names(self) -> set[str]:
        return {stage.name for policy in self.policies.values() for stage in policy.stages}

    def find_level(self, alpha: float) -> float | None:
        """Return the largest calibrated alpha (error bound) that does not exceed `alpha`, or None if all do."""
        return max((level for level in self.policies if level <= alpha + 1e-12), default=None)

    @cached_property
    def id(self) -> str:
        """A 16-digit hex hash of the calibration rows, the task, the thresholds and the models' fingerprint."""
        fingerprint = self.fingerprint and self.fingerprint.model_dump()
        content = [self.calibration_hash, self.task, self._serialize_thresholds(), fingerprint]
        miss_rates = [policy.max_miss_rates for policy in self.policies.values()]
        if any(miss_rates) or self.novelty_thresholds:  # appended only if set, so that older stored ids stay valid
            content += [miss_rates, self.novelty_thresholds]
        return hash_json(content)[:16]

    @cached_property
    def calibration_hash(self) -> str:
        """A hash of the calibration rows and the models, or of the thresholds if there is no calibration record.

        Drift monitors are keyed by this hash, so recalibrating on the same rows and models does not reset them.
        """
        if self.calibration is None:
            return hash_json([self.method, self.base_model, self._serialize_thresholds()])
        return hash_json([self.calibration.rows_digest, self.fingerprint and self.fingerprint.get_exact_fields()])

    def get_bound_name(self, decision: Decision) -> str:
        """Return the name of the error bound that covers the label `decision`, which also keys its drift monitors.

        The "=" prefix keeps a custom label such as "*" distinct from `POOLED`, the single bound over all labels.
        """
        if self.pooled:
            return POOLED
        return f"={decision}" if self.labels else decision

    def is_stopped(self, decision: Decision, alarmed: Collection[str]) -> bool:
        """Return whether a drift alarm stops the stand-in models from serving the label `decision`.

        `alarmed` has the names of the error bounds with an alarm. Under a single (pooled) bound any alarm stops all
        labels, since omitting one would change the certified distribution.
        """
        return bool(alarmed) if self.pooled else POOLED in alarmed or self.get_bound_name(decision) in alarmed

    def supports_prompt_form(self, prompt_form: str) -> bool:
        """Return whether the certificate covers prompts given as `prompt_form`: "inputs", "messages" or "fields".

        The forms are tokenized differently. A versioned certificate that records no forms covers all of them.
        """
        if self.format_version is None:  # CERTA calibrated on the rendered chat template
            return prompt_form != "inputs"
        forms = self.calibration and self.calibration.prompt_forms
        return not forms or prompt_form in forms

    def _sort_levels(self) -> dict[float, Level]:
        """Return `self.alpha` with its keys parsed as floats, in ascending order."""
        return {float(key): self.alpha[key] for key in sorted(self.alpha, key=float)}

    def _serialize_thresholds(self) -> list[Any]:
        """Return the thresholds as they are hashed into `id`. Changing this changes the ids of stored certificates."""
        if not self.is_chain:
            return [[alpha, level.tau_yes, level.tau_no] for alpha, level in self.levels.items()]
        chains = [
            [alpha, [[stage.name, stage.thresholds] for stage in policy.stages]]
            for alpha, policy in self.policies.items()
        ]
        return [chains, self.model_dump(include={"labels", "pooled", "learned"})]


def read_certificate(path: Path) -> Certificate:
    try:
        return Certificate.model_validate_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read the certificate: {error}") from error
    except ValidationError as error:
        raise SetupError(f"{path} is not a valid certificate: {format_validation_errors(error.errors())}") from error


def read_weights(certificate: Certificate, certificate_directory: Path) -> bytes | None:
    """Read and validate the weights of the certificate's learned stand-in models. Return None if it has none."""
    if not certificate.learned:
        return None
    path = certificate_directory / WEIGHTS_FILE
    try:
        with path.open("rb") as file:
            weights = file.read(MAX_WEIGHT_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read the certificate's weights: {error}") from error
    try:
        validate_weights(certificate.learned, weights)
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    return weights


def validate_weights(learned: Learned, weights: bytes) -> None:
    """Raise ValueError if `weights` exceeds the size limit or does not match `learned.weights_sha256`."""
    if len(weights) > MAX_WEIGHT_BYTES:
        raise ValueError(f"the weights are over the limit of {MAX_WEIGHT_BYTES >> 20} MB")
    if hashlib.sha256(weights).hexdigest() != learned.weights_sha256:
        raise ValueError("the weights are damaged, or belong to another certificate")

"""The base classes of model configs: the common keys, and the hooks that each model kind overrides."""

import string
import uuid
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from deployments.common.errors import HubOutageError, UnsupportedCheckpointError
from deployments.config import hub
from deployments.config.files import Raw, resolve_local_path
from deployments.config.suitability import read_json, reject_remote_code

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]*$"
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Dtype = Literal["float32", "bfloat16", "float16"]
Quantization = Literal["nf4", "int8", "w8a8", "w7a8", "none"]


def parse_placeholders(template: str) -> list[str]:
    """Return the placeholder names of a `str.format` template, in order. Raise if one is not a plain identifier."""
    names = []
    for _, name, format_spec, conversion in string.Formatter().parse(template):
        if name is None:
            continue
        if not name.isidentifier() or format_spec or conversion:
            raise ValueError("braces must enclose an identifier; write {{ and }} for literal braces")
        names.append(name)
    return names


def _validate_template(template: str) -> str:
    parse_placeholders(template)
    return template


Template = Annotated[str, AfterValidator(_validate_template)]


class Section(BaseModel):
    """An immutable part of a config file that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Autoscaling(Section):
    """Passed to Ray Serve's autoscaling options of the same names."""

    min_replicas: int = Field(1, ge=0)
    max_replicas: PositiveInt
    target_ongoing_requests: PositiveFloat = 1.5
    upscale_delay_s: float = Field(30, ge=0)
    downscale_delay_s: float = Field(600, ge=0)
    look_back_period_s: float = Field(30, ge=1)

    @model_validator(mode="after")
    def _validate_replica_range(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas={self.min_replicas} exceeds max_replicas={self.max_replicas}")
        return self


class Outage(Section):
    """Records that the Hub was unreachable at start-up. Replicas then share a commit under the key `pin_key`."""

    reason: str
    pin_key: str


class ModelConfig(Section):
    """One entry under `models`. Each kind has a subclass, which `kinds.py` lists."""

    kind: str
    aliases: list[str] = []

    @classmethod
    def resolve_files(cls, raw: Raw, config_directory: Path) -> Raw:
        """Return the unvalidated entry with each file reference replaced by an absolute path or the file's content."""
        return resolve_local_path(raw, config_directory)

    def get_checkpoints(self, name: str) -> dict[str, "CheckpointConfig"]:
        """Return the checkpoints that the model `name` loads, by deployment name."""
        return {name: self} if isinstance(self, CheckpointConfig) else {}

    def pin_checkpoints(self) -> Self:
        """Return a copy with each Hub model pinned to a commit. Raise if a checkpoint is missing or unsupported."""
        return self.pin_revision() if isinstance(self, CheckpointConfig) else self


class CheckpointConfig(Section):
    """One checkpoint in one deployment."""

    model: str = Field(min_length=1)
    revision: str | None = None
    dtype: Dtype | None = None
    gpu: float = Field(0, ge=0)
    accelerator_type: str | None = None
    cpu: float = Field(0.1, ge=0)
    threads: PositiveInt | None = None
    replicas: PositiveInt = 1
    autoscaling: Autoscaling | None = None
    queue_s: PositiveFloat = 30
    stuck_after_s: PositiveFloat = 300
    aliases: list[str] = []
    batch_tokens: PositiveInt | None = None
    max_length: PositiveInt | None = None
    cuda_graphs: bool = False
    varlen_attention: bool = False
    outage: InstanceOf[Outage] | None = None  # set by `pin_revision`; a config file cannot set it

    def pin_revision(self) -> Self:
        """Validate the checkpoint, and return a copy whose `revision` is a commit hash if it is a Hub model.

        If the Hub is unreachable, return an unvalidated copy with `outage` set instead.
        """
        is_local = hub.is_local(self.model)
        if is_local and not (Path(self.model) / "config.json").exists():
            return self  # the directory may exist only on the replicas' nodes
        try:
            model_directory = hub.fetch_config_directory(self.model, self.revision)
        except HubOutageError as error:
            return self.model_copy(update={"outage": Outage(reason=str(error), pin_key=uuid.uuid4().hex)})
        self.validate_model_directory(model_directory)
        return self if is_local else self.model_copy(update={"revision": model_directory.name})

    def validate_model_directory(self, model_directory: Path) -> None:
        """Raise UnsupportedCheckpointError unless the checkpoint's JSON files show that this kind can serve it."""
        hf_config = read_json(model_directory / "config.json")
        tokenizer_config = read_json(model_directory / "tokenizer_config.json")
        try:
            if not (model_directory / "config.json").exists():
                raise UnsupportedCheckpointError("it has no config.json")
            reject_remote_code(hf_config, tokenizer_config)
            self.validate_checkpoint(hf_config)
        except UnsupportedCheckpointError as error:
            raise UnsupportedCheckpointError(f"{self.model} cannot be served: {error}") from None

    def validate_checkpoint(self, hf_config: Raw) -> None:
        """Raise UnsupportedCheckpointError if this kind cannot serve a checkpoint with this config.json."""

    @property
    def needs_fixed_threads(self) -> bool:
        """Whether torch's thread count must stay constant, and not shrink while another model is busy."""
        return False

    @model_validator(mode="after")
    def _validate_scaling(self) -> Self:
        if self.autoscaling and self.replicas != 1:
            raise ValueError("set replicas or autoscaling, not both")
        return self

    @model_validator(mode="after")
    def _validate_gpu_options(self) -> Self:
        if (self.cuda_graphs or self.varlen_attention) and self.gpu > 1:
            raise ValueError("cuda_graphs and varlen_attention need the model on one GPU")
        if self.cuda_graphs and getattr(self, "quantization", "none") != "none":
            raise ValueError("cuda_graphs does not apply to a quantized model")
        if self.varlen_attention and self.dtype in (None, "float32"):
            raise ValueError("varlen_attention needs dtype float16 or bfloat16")
        return self

    @field_validator("gpu")
    @classmethod
    def _validate_gpu_count(cls, gpu: float) -> float:
        if gpu > 1 and gpu % 1:
            raise ValueError("must be a fraction of one GPU, or an integer")
        return gpu

"""The top level of a config file."""

import hashlib
import re
from typing import Annotated

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from deployments.common.errors import SetupError
from deployments.config.base import CheckpointConfig, ModelConfig, Section, Template, parse_placeholders


class Limits(Section):
    """Upper bounds on the size, duration and number of requests."""

    body_mb: PositiveFloat = 32
    inputs: PositiveInt = 2048
    mc_passes: PositiveInt = 32
    deadline_s: PositiveFloat = 600
    json_depth: int = Field(64, ge=8, le=128)
    json_values: PositiveInt = 1_000_000
    open_requests: int = Field(4096, ge=1, le=8192)


class UnavailableModel(ModelConfig):
    """A configured model whose files are missing or unsupported. /health reports it; the other models serve."""

    reason: str
    cause: type[SetupError]


class AnswerConfig(Section):
    """The `answer` section. Each model defaults to the first configured model of its kind."""

    reranker: str | None = None
    generator: str | None = None
    verifier: str | None = None
    nli: str = "nli"  # a classifier that also checks each claim, if a model has this name
    task: str = "sentence-support"
    prompt: Template
    min_relevance: float = Field(0.01, ge=0, le=1)
    max_tokens: PositiveInt = 200
    source_characters: PositiveInt = 4000
    windows_checked: PositiveInt = 2
    min_confidence: float = Field(0.6, ge=0.5, le=1)

    @field_validator("prompt")
    @classmethod
    def _validate_placeholders(cls, prompt: str) -> str:
        if set(parse_placeholders(prompt)) != {"sources", "query"}:
            raise ValueError("must contain {sources} and {query}, and no other placeholder")
        return prompt


def _parse_cors_origin(text: str) -> str:
    """Return the origin in lowercase, with no trailing slash. Raise `ValueError` unless it is `*` or an origin."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise ValueError("must be * or an origin, such as https://app.example.org, with no path")
    return origin


class Settings(Section):
    """The top-level keys of a config file, except `models`."""

    require_gpu: bool = False
    require_api_key: bool = False
    require_admin_key: bool = False
    require_all_models: bool | None = None  # None uses the value of require_gpu
    routers: PositiveInt = 1
    cors_origins: list[Annotated[str, AfterValidator(_parse_cors_origin)]] = []
    limits: Limits = Limits()
    answer: AnswerConfig | None = None
    state_dir: str = "../state"


class Config(Settings):
    """A loaded config, with every file reference resolved."""

    models: dict[str, ModelConfig]
    api_key_digest: str | None = None
    admin_key_digest: str | None = None

    def get_checkpoints(self) -> dict[str, CheckpointConfig]:
        """Return the checkpoints of all models, by deployment name."""
        checkpoints = {}
        for name, model in self.models.items():
            checkpoints.update(model.get_checkpoints(name))
        return checkpoints


def hash_api_key(key: bytes) -> str:
    """Return the SHA-256 hex digest of the stripped `key`. The config, which Serve stores, holds only this digest."""
    return hashlib.sha256(key.strip()).hexdigest()

"""The options that chat and text completions share: sampling, stop conditions and structured output."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AliasChoices, Field, Json, field_validator, model_validator

from deployments.schemas.base import RequestModel, Seed, Text, TokenId
from deployments.schemas.unknown_fields import UnsupportedField

Schema = dict[str, Any] | Json[dict[str, Any]]
Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, fail_fast=True)]

_MAX_LOGIT_BIAS_TOKENS = 1024
_ANY_OBJECT_SCHEMA = {"type": "object"}


class Constraint(NamedTuple):
    """A structured-output constraint on the generated content."""

    field: str  # the name of the request field that set it, for error messages
    kind: str  # json, regex, choice or grammar; lark once a JSON schema is compiled
    value: Any
    strict: bool = False


class JsonSchema(RequestModel):
    name: Text | None = None
    description: Text | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(RequestModel):
    unsupported = {"schema": UnsupportedField("a schema outside json_schema")}

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _validate_json_schema_presence(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be set if and only if type is json_schema")
        return self


class StructuredOutputs(RequestModel):
    """vLLM's `structured_outputs` field."""

    unsupported = {
        "structural_tag": UnsupportedField("a structural tag"),
        "whitespace_pattern": UnsupportedField("a whitespace pattern"),
        "disable_additional_properties": UnsupportedField("closing a schema's objects from outside it"),
    }

    definition: Schema | None = Field(None, alias="json")
    regex: Text | None = None
    choice: Choices | None = None
    grammar: Text | None = None
    json_object: bool = False


class SamplingOptions(RequestModel):
    """An option that is None defaults to its value in the checkpoint's generation_config.json."""

    model: Text | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)  # 0 and -1 disable it
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    stop_token_ids: list[TokenId] = Field([], max_length=64)
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0, lt=2**31)
    seed: Seed | None = None
    n: int = Field(1, ge=1, le=128)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = Field(None, validation_alias=AliasChoices("guided_json", "json_schema"))
    guided_regex: Text | None = None
    guided_choice: Choices | None = None
    guided_grammar: Text | None = Field(None, validation_alias=AliasChoices("guided_grammar", "grammar"))
    cache_salt: Text = ""

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _validate_logit_bias_size(cls, logit_bias: Any) -> Any:
        if isinstance(logit_bias, dict) and len(logit_bias) > _MAX_LOGIT_BIAS_TOKENS:
            raise ValueError(f"{len(logit_bias):,} tokens is over the limit of {_MAX_LOGIT_BIAS_TOKENS:,}")
        return logit_bias or {}

    @model_validator(mode="after")
    def _validate_constraints(self) -> Self:
        constraints = self._collect_constraints()
        if len(constraints) > 1:
            raise ValueError(
                f"{constraints[0].field} and {constraints[1].field} both constrain the output; set only one"
            )
        if constraints and self.eos_override_field:
            raise ValueError(f"{constraints[0].field} cannot be combined with {self.eos_override_field}")
        return self

    @property
    def eos_override_field(self) -> str | None:
        """The name of the first set field that overrides end-of-sequence handling, or None. Grammars forbid these."""
        return next((name for name in ("min_tokens", "ignore_eos", "stop_token_ids") if getattr(self, name)), None)

    @property
    def constraint(self) -> Constraint | None:
        """The request's structured-output constraint, or None if it has none."""
        return next(iter(self._collect_constraints()), None)

    def _collect_constraints(self) -> list[Constraint]:
        """Return a constraint for each structured-output field that is set."""
        constraints = [
            Constraint("guided_json", "json", self.guided_json),
            Constraint("guided_regex", "regex", self.guided_regex),
            Constraint("guided_choice", "choice", self.guided_choice),
            Constraint("guided_grammar", "grammar", self.guided_grammar),
        ]
        if self.response_format and self.response_format.type != "text":
            json_schema = self.response_format.json_schema
            schema = json_schema.definition if json_schema else _ANY_OBJECT_SCHEMA
            strict = bool(json_schema and json_schema.strict)
            constraints.append(Constraint("response_format", "json", schema, strict))
        if params := self.structured_outputs:
            constraints += [
                Constraint("structured_outputs.json", "json", params.definition),
                Constraint("structured_outputs.json", "json", _ANY_OBJECT_SCHEMA if params.json_object else None),
                Constraint("structured_outputs.regex", "regex", params.regex),
                Constraint("structured_outputs.choice", "choice", params.choice),
                Constraint("structured_outputs.grammar", "grammar", params.grammar),
            ]
        return [constraint for constraint in constraints if constraint.value not in (None, "")]

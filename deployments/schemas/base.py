"""The base class and field types of every request, whether it arrives over HTTP or through a handle."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from typing_extensions import TypedDict

from deployments.common.errors import BadRequestError, format_validation_errors
from deployments.schemas.unknown_fields import LenientValidation, UnsupportedField

_MAX_KEYS = 100  # pydantic builds an error for each unknown key, which is slow

Item = TypeVar("Item")
Text = Annotated[str, Field(min_length=0)]  # the bound makes pydantic reject an unpaired surrogate
BoundedList = Annotated[list[Item], Field(fail_fast=True)]  # stops at the first invalid item; has no length limit
Count = Annotated[int, Field(ge=1, lt=2**31)]
Alpha = Annotated[float, Field(gt=0, lt=1)]
TopN = Annotated[int, Field(ge=0, lt=2**63)]  # 0 selects all results
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), le=2**64 - 1)]
Truncate = Literal["end", "start", "none"]  # the side from which to truncate; none rejects a text that is too long


def _check_not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text


def _wrap_single_text(texts: Any) -> Any:
    """Wrap a string in a list. Raise `ValueError` for token ids, which some OpenAI clients send."""
    if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
        raise ValueError(
            "must be text, not token ids or nested lists; in LangChain, set check_embedding_ctx_length=False"
        )
    return [texts] if isinstance(texts, str) else texts


Query = Annotated[Text, AfterValidator(_check_not_blank)]
Texts = Annotated[BoundedList[Text], BeforeValidator(_wrap_single_text, json_schema_input_type=str | list[str])]


class RequestModel(BaseModel):
    """An unknown field is an error, except in a request that came by another server's protocol."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    unsupported: ClassVar[Mapping[str, UnsupportedField]] = {}

    @model_validator(mode="before")
    @classmethod
    def _filter_fields(cls, content: Any, info: ValidationInfo) -> Any:
        """Remove the null fields, and also the unknown ones if the validation context is a `LenientValidation`."""
        if not isinstance(content, dict):
            raise ValueError("must be a JSON object")
        if len(content) > _MAX_KEYS:
            raise ValueError("has too many keys")
        content = {key: value for key, value in content.items() if value is not None}
        if isinstance(info.context, LenientValidation):
            return info.context.remove_unknown_fields(content, _get_accepted_names(cls), cls.unsupported)
        return content

    @classmethod
    def parse_request(cls, content: Any) -> Self:
        """Validate a caller's `content`. Raise `BadRequestError` if it is invalid."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise BadRequestError(format_validation_errors(error.errors())) from None


@cache
def _get_accepted_names(model_type: type[RequestModel]) -> set[str]:
    """Return the keys that `model_type` accepts: each field's validation aliases, or else its name."""
    aliases = [field.validation_alias or name for name, field in model_type.model_fields.items()]
    return {str(name) for alias in aliases for name in getattr(alias, "choices", [alias])}


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]
    completion_tokens: NotRequired[int]
    total_tokens: int


class TruncationReport(TypedDict, total=False):
    truncated: list[int]  # the indices of the truncated inputs; absent if there are none


def build_input_usage(token_count: int) -> Usage:
    """Return the `usage` of a request that generates no tokens."""
    return {"prompt_tokens": token_count, "total_tokens": token_count}


def build_truncation_report(truncated: list[int]) -> TruncationReport:
    """Return the response field that lists the truncated inputs' indices, or no field if there are none."""
    return {"truncated": truncated} if truncated else {}

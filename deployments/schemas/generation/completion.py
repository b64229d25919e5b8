"""The request and the response of text completions, which apply no chat template."""

from typing import Annotated, Any, NotRequired

from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from deployments.schemas.base import BoundedList, Text, TokenId, Usage
from deployments.schemas.generation.output import FinishReason
from deployments.schemas.generation.sampling import SamplingOptions


def _wrap_single_prompt(prompt: Any) -> Any:
    """Wrap one string, or one list of token ids, in a list of prompts."""
    is_token_list = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], int)
    return [prompt] if isinstance(prompt, str) or is_token_list else prompt


class CompletionRequest(SamplingOptions):
    prompt: Annotated[
        list[Text | BoundedList[TokenId]],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(_wrap_single_prompt, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
    ]
    max_tokens: int = Field(16, ge=0, lt=2**31)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    add_special_tokens: bool = True


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None


class TextCompletion(TypedDict):
    """OpenAI's completion, or one chunk of it."""

    id: str
    object: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: NotRequired[Usage]

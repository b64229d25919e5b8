"""The request and the response of chat completions."""

from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import Field, field_validator, model_validator
from typing_extensions import TypedDict

from deployments.schemas.base import Count, RequestModel, Text, Usage
from deployments.schemas.generation.output import FinishReason, TokenLogprob
from deployments.schemas.generation.sampling import SamplingOptions
from deployments.schemas.generation.tools import FunctionDefinition, NamedToolChoice, Tool, ToolCall, ToolCallParam
from deployments.schemas.unknown_fields import UnsupportedField


class TextMessage(RequestModel):
    role: Literal["system", "user", "assistant"]
    content: Text

    @field_validator("role", mode="before")
    @classmethod
    def _map_developer_role(cls, role: Any) -> Any:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _join_text_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise ValueError("only text parts are supported")
        return "\n".join(part["text"] for part in content)


TextMessages = Annotated[list[TextMessage], Field(min_length=1, max_length=4096, fail_fast=True)]


class ChatMessage(TextMessage):
    unsupported = {
        "audio": UnsupportedField("audio"),
        "function_call": UnsupportedField("this older form of tool_calls"),
    }

    role: Literal["system", "user", "assistant", "tool"]  # type: ignore[assignment]
    content: Text = ""
    name: Text | None = None
    reasoning_content: Text | None = None
    reasoning: Text | None = None
    tool_calls: list[ToolCallParam] = Field([], max_length=128)
    tool_call_id: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _extract_reasoning_parts(cls, message: Any) -> Any:
        """Move an assistant's thinking parts to `reasoning_content`, and read a refusal part as text."""
        if not isinstance(message, dict) or message.get("role") != "assistant":
            return message
        if not isinstance(message.get("content"), list):
            return message
        content_parts = []
        reasoning_texts = []
        for part in message["content"]:
            part_type = part.get("type") if isinstance(part, dict) else None
            if part_type in ("thinking", "reasoning", "redacted_thinking"):
                # Mistral nests a list of text parts, and Anthropic sends a string.
                reasoning_texts.append(cls._join_text_parts(part.get(part_type) or part.get("text") or ""))
            elif part_type == "refusal":
                content_parts.append({"type": "text", "text": part.get("refusal")})
            else:
                content_parts.append(part)
        if not all(isinstance(text, str) for text in reasoning_texts):
            raise ValueError("a thinking part must contain text")
        reasoning = message.get("reasoning_content") or "\n".join(filter(None, reasoning_texts)) or None
        return {**message, "content": content_parts, "reasoning_content": reasoning}

    @model_validator(mode="after")
    def _validate_role_fields(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"content is required for role {self.role}")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError(f"tool_calls requires role assistant, not {self.role}")
        return self


class ChatRequest(SamplingOptions):
    messages: list[ChatMessage] = Field(min_length=1, max_length=4096, fail_fast=True)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Text | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _validate_field_combinations(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens disagree; set only one")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs requires logprobs: true")
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
        if len(set(names)) < len(names):
            raise ValueError("tools: function names must be unique")
        if self.requires_tool_call and not self.callable_tools:
            raise ValueError("tool_choice: requires a tool that is not in tools")
        if self.callable_tools and self.eos_override_field:
            raise ValueError(f"tools cannot be combined with {self.eos_override_field}")
        return self

    @property
    def requires_tool_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def callable_tools(self) -> list[FunctionDefinition]:
        """The functions that `tool_choice` allows the model to call."""
        if isinstance(self.tool_choice, NamedToolChoice):
            return [tool.function for tool in self.tools if tool.function.name == self.tool_choice.function.name]
        if self.tool_choice == "none":
            return []
        return [tool.function for tool in self.tools]


class ResponseMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str
    reasoning: str  # an alias of reasoning_content, since clients read either
    tool_calls: list[ToolCall]


class ChoiceLogprobs(TypedDict):
    content: list[TokenLogprob]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[ResponseMessage]  # in a non-streaming response
    delta: NotRequired[ResponseMessage]  # in a chunk of a stream
    logprobs: ChoiceLogprobs | None
    finish_reason: FinishReason | None


class ChatCompletion(TypedDict):
    """OpenAI's chat completion, or one chunk of it."""

    id: str
    object: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: NotRequired[Usage]

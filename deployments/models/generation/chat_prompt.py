"""Converts a chat request to the inputs of a chat template, and those to token ids."""

import hashlib
import inspect
import json
from itertools import groupby
from typing import Any

import orjson
from transformers import PreTrainedTokenizerBase

from deployments.common.errors import BadRequestError
from deployments.engine.tokenizer import TextTokenizer, exceeds_length, is_within_character_limit
from deployments.models.generation.reply.format import ReplyFormat
from deployments.schemas.generation.chat import ChatMessage, ChatRequest
from deployments.schemas.generation.tools import FunctionDefinition

TemplateMessage = dict[str, Any]

# These would be read by transformers and not by the template. `chat_template` would run a caller's template.
_RESERVED_KWARGS = {
    "messages",
    "conversations",
    "turns",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
}
_SHORT_ID_LENGTH = 9
_MAX_JSON_BYTES_PER_CHARACTER = 6
_TOOLS_PROMPT = """\
You can call these tools:
{tools}
To call one, reply only with {{"name": NAME, "arguments": ARGUMENTS}}."""
# Without this, a small model repeats the call.
_TOOL_RESULT_SUFFIX = "\n\nIf that is enough, tell me the answer in a plain sentence."


def encode_chat(
    tokenizer: TextTokenizer,
    messages: list[TemplateMessage],
    template_kwargs: dict[str, Any],
    max_tokens: int,
    field: str,
) -> list[int] | None:
    """Render and tokenize `messages`. Return None if they exceed `max_tokens`. An error names the request's `field`."""
    min_character_count = len(orjson.dumps([messages, template_kwargs], str)) // _MAX_JSON_BYTES_PER_CHARACTER
    if not is_within_character_limit(min_character_count, max_tokens):
        return None
    [token_ids] = tokenizer.encode_untrusted([tokenizer.apply_chat_template(messages, **template_kwargs)], max_tokens)
    tokenizer.check_embeddable(token_ids, field)
    return None if exceeds_length(token_ids, max_tokens) else token_ids


def build_template_inputs(
    request: ChatRequest, reply_format: ReplyFormat
) -> tuple[list[TemplateMessage], dict[str, Any]]:
    """Return the messages and the keyword arguments to pass to the chat template."""
    template_kwargs = _build_template_kwargs(request)
    messages = [_convert_message(message) for message in request.messages]
    if not reply_format.template_supports_tools:
        return _inline_tools(messages, request.callable_tools), template_kwargs
    if reply_format.requires_short_call_ids:
        _shorten_call_ids(messages)
    tools = [{"type": "function", "function": _convert_function(tool.function)} for tool in request.tools]
    return messages, template_kwargs | {"tools": tools or None}


def _build_template_kwargs(request: ChatRequest) -> dict[str, Any]:
    """Return the request's chat template variables. Raise BadRequestError if it sets a reserved one."""
    if reserved_keys := _RESERVED_KWARGS & request.chat_template_kwargs.keys():
        raise BadRequestError(f"chat_template_kwargs: {min(reserved_keys)} cannot be set, because it is reserved")
    kwargs: dict[str, Any] = {}
    if request.reasoning_effort:
        kwargs["reasoning_effort"] = request.reasoning_effort
        kwargs["enable_thinking"] = request.reasoning_effort != "none"
    kwargs |= request.chat_template_kwargs
    kwargs["continue_final_message"] = request.continue_final_message
    kwargs["add_generation_prompt"] = not request.continue_final_message and request.add_generation_prompt is not False
    return kwargs


def _shorten_call_ids(messages: list[TemplateMessage]) -> None:
    """Replace each tool call id by a hash of nine letters and digits, in place, as Mistral's templates require."""

    def shorten_id(call_id: str) -> str:
        if len(call_id) == _SHORT_ID_LENGTH and call_id.isascii() and call_id.isalnum():
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]

    for message in messages:
        if message["role"] == "tool":
            message["tool_call_id"] = shorten_id(message.get("tool_call_id", ""))
        for call in message.get("tool_calls", []):
            call["id"] = shorten_id(call["id"])


def _convert_message(message: ChatMessage) -> TemplateMessage:
    """Return `message` as the dict that chat templates expect."""
    converted = message.model_dump(include={"role", "content", "name", "tool_call_id"}, exclude_none=True)
    if reasoning := message.reasoning_content or message.reasoning:
        converted |= {"reasoning_content": reasoning, "reasoning": reasoning}
    if message.tool_calls:
        converted["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": _parse_arguments(call.function.arguments)},
            }
            for call in message.tool_calls
        ]
    return converted


def _parse_arguments(arguments: str | dict[str, Any]) -> Any:
    """Parse a tool call's JSON arguments, since templates expect an object. Return invalid JSON unchanged."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return orjson.loads(arguments or "{}")
    except ValueError:
        return arguments


def _convert_function(function: FunctionDefinition) -> dict[str, Any]:
    """Return `function` as the dict that chat templates expect."""
    parameters = function.parameters or {"type": "object", "properties": {}}
    return function.model_dump(exclude={"strict"}) | {"parameters": parameters}


def _inline_tools(messages: list[TemplateMessage], tools: list[FunctionDefinition]) -> list[TemplateMessage]:
    """Rewrite tool definitions, calls and results as plain text, for a template that does not support tools."""
    has_tool_messages = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
    if not tools and not has_tool_messages:
        return messages
    text_messages = _inline_calls_and_results(messages)
    if tools:
        definitions = "\n".join(json.dumps(_convert_function(tool), ensure_ascii=False) for tool in tools)
        index = 1 if text_messages[0]["role"] == "system" else 0
        text_messages.insert(index, {"role": "system", "content": _TOOLS_PROMPT.format(tools=definitions)})
    # Merge consecutive messages of one role, since some templates require roles to alternate.
    return [
        {"role": role, "content": "\n\n".join(message["content"] for message in group)}
        for role, group in groupby(text_messages, key=lambda message: message["role"])
    ]


def _inline_calls_and_results(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Return `messages` with each tool call appended to its content as JSON, and each result as a user message."""
    names_by_call_id = {
        call["id"]: call["function"]["name"] for message in messages for call in message.get("tool_calls", [])
    }
    text_messages = []
    for message, next_message in zip(messages, [*messages[1:], {}], strict=True):
        if message["role"] == "tool":
            tool_name = names_by_call_id.get(message.get("tool_call_id"), "The tool")
            content = f"{tool_name} returned: {message['content']}"
            if next_message.get("role") != "tool":
                content += _TOOL_RESULT_SUFFIX
            text_messages.append({"role": "user", "content": content})
        else:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
            content = "\n".join(filter(None, [message["content"], *calls]))
            text_messages.append({"role": message["role"], "content": content})
    return text_messages

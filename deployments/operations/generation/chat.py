"""Chat completions, streaming and non-streaming."""

from collections.abc import AsyncGenerator

from deployments.operations.generation.dispatch import GenerationDispatcher
from deployments.operations.registry import ModelRegistry
from deployments.schemas.generation.chat import ChatChoice, ChatCompletion, ChatRequest, ResponseMessage
from deployments.schemas.generation.output import Output


class Chat:
    def __init__(self, registry: ModelRegistry) -> None:
        self._dispatcher = GenerationDispatcher(registry, "chatcmpl")

    async def complete(self, request: ChatRequest) -> ChatCompletion:
        """Return OpenAI's `chat.completion` object."""
        return await self._dispatcher.complete(request, "chat.completion", _format_complete_choice)

    def stream(self, request: ChatRequest, include_usage: bool) -> AsyncGenerator[ChatCompletion, None]:
        """Return a stream of OpenAI's `chat.completion.chunk` objects."""
        started_indices = set()

        def format_chunk_choice(output: Output) -> ChatChoice:
            delta = _format_message(output)
            if output.index not in started_indices:
                started_indices.add(output.index)
                delta = {"role": "assistant", **delta}
            return {**_format_choice_fields(output), "delta": delta}

        return self._dispatcher.stream(request, "chat.completion.chunk", format_chunk_choice, include_usage)


def _format_complete_choice(output: Output) -> ChatChoice:
    """Return a choice of a non-streaming response. Blank content beside tool calls is null."""
    message: ResponseMessage = {"role": "assistant", **_format_message(output)}
    if output.tool_calls and not output.text.strip():
        message["content"] = None
    return {**_format_choice_fields(output), "message": message}


def _format_choice_fields(output: Output) -> ChatChoice:
    """Return the fields that streaming and non-streaming choices share."""
    return {
        "index": output.index,
        "logprobs": None if output.logprobs is None else {"content": output.logprobs},
        "finish_reason": output.finish_reason,
    }


def _format_message(output: Output) -> ResponseMessage:
    message: ResponseMessage = {"content": output.text}
    if output.reasoning:
        message["reasoning_content"] = output.reasoning
        message["reasoning"] = output.reasoning
    if output.tool_calls:
        message["tool_calls"] = output.tool_calls
    return message

"""Text completions, streaming and non-streaming."""

from collections import Counter
from collections.abc import AsyncGenerator
from functools import partial

from deployments.operations.generation.dispatch import GenerationDispatcher
from deployments.operations.registry import ModelRegistry
from deployments.schemas.generation.completion import (
    CompletionChoice,
    CompletionLogprobs,
    CompletionRequest,
    TextCompletion,
)
from deployments.schemas.generation.output import Output, TokenLogprob


class TextCompletions:
    def __init__(self, registry: ModelRegistry) -> None:
        self._dispatcher = GenerationDispatcher(registry, "cmpl")

    async def complete(self, request: CompletionRequest) -> TextCompletion:
        """Return OpenAI's `text_completion` object."""
        return await self._dispatcher.complete(request, "text_completion", partial(_format_choice, Counter()))

    def stream(self, request: CompletionRequest, include_usage: bool) -> AsyncGenerator[TextCompletion, None]:
        """Return a stream of OpenAI's `text_completion` chunks."""
        return self._dispatcher.stream(request, "text_completion", partial(_format_choice, Counter()), include_usage)


def _format_choice(next_offsets: Counter[int], output: Output) -> CompletionChoice:
    """Return `output` as an OpenAI choice. Update `next_offsets`, which maps a choice index to its next text offset."""
    logprobs: CompletionLogprobs | None = None
    if output.logprobs is not None:
        text_offsets = []
        for entry in output.logprobs:
            text_offsets.append(next_offsets[output.index])
            next_offsets[output.index] += len(entry["token"])
        logprobs = {
            "tokens": [entry["token"] for entry in output.logprobs],
            "token_logprobs": [entry["logprob"] for entry in output.logprobs],
            "top_logprobs": [_format_top_logprobs(entry) for entry in output.logprobs],
            "text_offset": text_offsets,
        }
    return {"index": output.index, "text": output.text, "logprobs": logprobs, "finish_reason": output.finish_reason}


def _format_top_logprobs(entry: TokenLogprob) -> dict[str, float | None] | None:
    """Map the top tokens and the sampled token to their logprobs. Return None for the first prompt token."""
    if entry["logprob"] is None:
        return None
    return {candidate["token"]: candidate["logprob"] for candidate in [*entry["top_logprobs"], entry]}

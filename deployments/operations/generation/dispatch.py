"""Sends a chat or completion request to its generator, and wraps the outputs in OpenAI's response format."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

from deployments.operations.registry import ModelRegistry
from deployments.schemas.base import Usage
from deployments.schemas.deployment import Deployment
from deployments.schemas.generation.chat import ChatRequest
from deployments.schemas.generation.completion import CompletionRequest
from deployments.schemas.generation.interface import GeneratorApi
from deployments.schemas.generation.output import Output

GenerationRequest = ChatRequest | CompletionRequest
ChoiceFormatter = Callable[[Output], Any]


class GenerationDispatcher:
    def __init__(self, registry: ModelRegistry, id_prefix: str) -> None:
        self._registry = registry
        self._id_prefix = id_prefix
        self._generators: Mapping[str, Deployment[GeneratorApi]] = registry.deployments

    async def complete(self, request: GenerationRequest, object_type: str, format_choice: ChoiceFormatter) -> Any:
        """Return the non-streaming response, whose `object` field is `object_type`."""
        model_name = self._resolve_generator(request)
        with self._registry.observe_request(model_name):
            outputs = await self._generators[model_name].remote.complete(request)
        return {
            **self._build_metadata(model_name, object_type),
            "choices": [format_choice(output) for output in outputs],
            "usage": _compute_usage(outputs, request.n),
        }

    async def stream(
        self, request: GenerationRequest, object_type: str, format_choice: ChoiceFormatter, include_usage: bool
    ) -> AsyncGenerator[Any, None]:
        """Yield one chunk for each output and then, with `include_usage`, one with the token counts."""
        model_name = self._resolve_generator(request)
        metadata = self._build_metadata(model_name, object_type)
        final_outputs = []
        with self._registry.observe_request(model_name):
            async with aclosing(self._generators[model_name].remote.stream_outputs(request)) as stream:
                async for outputs in stream:
                    for output in outputs:
                        if output.finish_reason:
                            final_outputs.append(output)
                        yield {**metadata, "choices": [format_choice(output)]}
        if include_usage:
            yield {**metadata, "choices": [], "usage": _compute_usage(final_outputs, request.n)}

    def _resolve_generator(self, request: GenerationRequest) -> str:
        """Return the generator's name. Raise if the request has more choices than `limits.inputs`."""
        prompt_count = len(request.prompt) if isinstance(request, CompletionRequest) else 1
        self._registry.check_count_limit(range(prompt_count * request.n), "prompts times n")
        return self._registry.resolve_model(request.model, "generator")

    def _build_metadata(self, model_name: str, object_type: str) -> dict[str, Any]:
        """Return the fields that all chunks of one response share, with a new id."""
        return {
            "id": f"{self._id_prefix}-{uuid.uuid4().hex}",
            "object": object_type,
            "created": int(time.time()),
            "model": model_name,
        }


def _compute_usage(final_outputs: list[Output], choices_per_prompt: int) -> Usage:
    """Sum the token counts. Each prompt counts once, with the minimum `cached_tokens` among its choices."""
    outputs = sorted(final_outputs, key=lambda output: output.index)
    prompt_tokens = 0
    cached_tokens = 0
    for start in range(0, len(outputs), choices_per_prompt):
        prompt_outputs = outputs[start : start + choices_per_prompt]
        prompt_tokens += prompt_outputs[0].prompt_tokens
        cached_tokens += min(output.cached_tokens for output in prompt_outputs)
    completion_tokens = sum(output.completion_tokens for output in outputs)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }

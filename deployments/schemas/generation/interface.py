"""The generator's interface."""

from collections.abc import AsyncGenerator
from typing import Protocol

from deployments.schemas.beliefs import BeliefOptions
from deployments.schemas.generation.chat import ChatRequest
from deployments.schemas.generation.completion import CompletionRequest
from deployments.schemas.generation.output import Output


class GeneratorApi(Protocol):
    """Implemented by `models.generation.model.GenerationModel`."""

    async def complete(self, request: ChatRequest | CompletionRequest) -> list[Output]:
        """Return one complete output for each choice. The choices of one prompt are consecutive."""

    def stream_outputs(self, request: ChatRequest | CompletionRequest) -> AsyncGenerator[list[Output], None]:
        """Yield lists of incremental outputs, each with what was generated since the previous list."""

    async def generate_beliefs(self, chunks: list[str], options: BeliefOptions) -> list[list[str]]:
        """Return, for each chunk of a narrative, its greedy text, or the text of each MC Dropout pass."""

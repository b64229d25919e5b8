"""The base class of every loaded model: health checks, metadata, and the tokenizer's routes."""

import asyncio
from contextlib import suppress
from typing import Any

from deployments.common.errors import BadRequestError, OverloadedError
from deployments.config import hub
from deployments.config.base import CheckpointConfig
from deployments.engine.device import Device
from deployments.engine.layers.linear import count_weight_bytes
from deployments.engine.tokenizer import TextTokenizer
from deployments.engine.worker import Worker
from deployments.schemas.model import DecodeRequest, ModelApi, ModelInfo, TokenizeRequest, TokenSpan


class Model(ModelApi):
    network: Any  # a transformers model, or our own implementation of its forward pass
    tokenizer: TextTokenizer
    worker: Worker
    max_length: int
    prompts: dict[str, str] = {}

    def __init__(self, config: CheckpointConfig, device: Device) -> None:
        self.device = device
        self.model_directory = hub.download(config.model, config.revision)
        config.validate_model_directory(self.model_directory)
        self._probe_task: asyncio.Task[None] | None = None

    async def probe(self) -> None:
        """Run one minimal request through the model, and raise if it fails."""
        raise NotImplementedError

    async def warm_up(self) -> None:
        await self.probe()

    async def check_health(self) -> None:
        """Raise if the worker is dead or stuck, or if the test request (`probe`) sent after a failed input failed.

        That request can queue behind other work, so it runs as a background task and a later call reads its result.
        """
        self.worker.check_health()
        if self._probe_task and self._probe_task.done():
            with suppress(OverloadedError):
                self._probe_task.result()  # a failed task is kept, so every later check raises too
                self.worker.needs_health_probe = False
            self._probe_task = None
        if self.worker.needs_health_probe and not self._probe_task:
            self._probe_task = asyncio.create_task(self.probe())

    async def ping(self) -> str:
        """Return the device's name without running the model."""
        return self.device.name

    async def get_info(self) -> ModelInfo:
        return ModelInfo(
            device=self.device.name,
            dtype=str(self.network.dtype).removeprefix("torch."),
            threads=self.device.threads,
            max_length=self.max_length,
            batch_tokens=self.worker.step_tokens,
            weight_bytes=count_weight_bytes(self.network),
            occupancy=self.worker.get_occupancy(),
            details=self._get_info_details(),
        )

    async def tokenize(self, request: TokenizeRequest) -> list[list[TokenSpan]]:
        prompt = self._get_named_prompt(request.prompt_name) if request.prompt_name else ""

        def tokenize_inputs() -> list[list[TokenSpan]]:
            return [
                self.tokenizer.get_token_spans(prompt + text, request.add_special_tokens) for text in request.inputs
            ]

        return await asyncio.to_thread(tokenize_inputs)

    async def decode(self, request: DecodeRequest) -> list[str]:
        def decode_sequences() -> list[str]:
            texts = []
            for token_ids in request.ids:
                self.tokenizer.check_token_ids(token_ids, "ids")
                texts.append(self.tokenizer.backend_tokenizer.decode(token_ids, request.skip_special_tokens))
            return texts

        return await asyncio.to_thread(decode_sequences)

    def _get_named_prompt(self, name: str) -> str:
        """Return the input prefix that the model's `prompts` define as `name`, or raise BadRequestError."""
        if name not in self.prompts:
            raise BadRequestError(f"prompt_name: must be one of this model's prompts, {list(self.prompts)}")
        return self.prompts[name]

    def _get_info_details(self) -> dict[str, Any]:
        """Return the entries of `ModelInfo.details`, which depend on the kind of model."""
        return {}

"""Serves chat, text completions and belief passes. Each choice or pass is one sequence of the decode engine."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from deployments.common.errors import RequestTooLargeError
from deployments.config.models.generator import GeneratorConfig
from deployments.engine.decode.engine import DecodeEngine
from deployments.engine.decode.grammar import GrammarCompiler
from deployments.engine.device import Device
from deployments.engine.loader import get_context_length, load_model, read_config, resolve_max_length
from deployments.engine.networks.llama import LlamaLike
from deployments.engine.offload import run_in_thread
from deployments.engine.tokenizer import TextTokenizer
from deployments.models.base import Model
from deployments.models.generation.beliefs import build_belief_sequences
from deployments.models.generation.chat import build_chat_choices
from deployments.models.generation.choice import ChoiceState
from deployments.models.generation.completion import build_completion_choices
from deployments.models.generation.context import GenerationContext, find_stop_ids, get_default_sampling_params
from deployments.models.generation.output_validation import OutputValidator
from deployments.models.generation.reply.format import ReplyFormat
from deployments.schemas.beliefs import BeliefOptions
from deployments.schemas.generation.chat import ChatRequest
from deployments.schemas.generation.completion import CompletionRequest
from deployments.schemas.generation.interface import GeneratorApi
from deployments.schemas.generation.output import Output

_MAX_LOGPROB_COUNT = 1 << 22  # in one response


class GenerationModel(Model, GeneratorApi):
    worker: DecodeEngine

    def __init__(self, config: GeneratorConfig, device: Device) -> None:
        super().__init__(config, device)
        self._config = config
        self.tokenizer = TextTokenizer(self.model_directory)
        dtype = config.dtype or device.get_generation_dtype(read_config(self.model_directory).model_type)
        kv_cache_bytes = config.kv_cache_mb * 2**20
        hf_model = load_model(
            self.model_directory,
            AutoModelForCausalLM,
            device,
            dtype,
            config.quantization,
            kv_cache_bytes=kv_cache_bytes,
        )
        self.network = LlamaLike(hf_model, config.quantization)
        stop_ids = find_stop_ids(self.tokenizer, hf_model.generation_config.eos_token_id)
        reply_format = ReplyFormat(self.tokenizer, stop_ids)
        self.worker = DecodeEngine(self.network, config, device)
        self.max_length = self._derive_max_length()
        self._context = GenerationContext(
            tokenizer=self.tokenizer,
            grammars=GrammarCompiler(self.tokenizer, self.network.vocab_size, sorted(stop_ids)),
            reply_format=reply_format,
            stop_ids=stop_ids,
            default_params=get_default_sampling_params(hf_model.generation_config),
            max_length=self.max_length,
            vocab_size=self.network.vocab_size,
            is_low_precision=self.network.dtype != torch.float32 or config.quantization == "w8a8",
        )

    async def probe(self) -> None:
        if self.tokenizer.has_chat_template:
            messages = [{"role": "user", "content": "a"}]
            await self.complete(ChatRequest.parse_request({"messages": messages, "max_tokens": 2}))
        else:
            await self.complete(CompletionRequest.parse_request({"prompt": "a", "max_tokens": 2}))

    async def stream_outputs(self, request: ChatRequest | CompletionRequest) -> AsyncGenerator[list[Output], None]:
        choices = await run_in_thread(lambda: self._build_choices(request))
        validator = OutputValidator(request, self._generate_unvalidated)
        async with aclosing(self.worker.stream([choice.seq for choice in choices])) as stream:
            async for deltas in stream:
                outputs = [choices[delta.index].build_output(delta) for delta in deltas]
                for output in outputs:
                    await validator.validate_output(output, choices[output.index].echo_text)
                yield outputs

    async def complete(self, request: ChatRequest | CompletionRequest) -> list[Output]:
        choices = await run_in_thread(lambda: self._build_choices(request))
        outputs = await self._decode_choices(choices)
        validator = OutputValidator(request, self._generate_unvalidated)
        for output in outputs:
            await validator.validate_output(output, choices[output.index].echo_text)
        return outputs

    async def generate_beliefs(self, chunks: list[str], options: BeliefOptions) -> list[list[str]]:
        """Return, for each chunk of a narrative, its greedy text, or the text of each MC Dropout pass."""
        seqs = await run_in_thread(lambda: build_belief_sequences(self._context, self._config, chunks, options))
        texts = [delta.text.strip() for delta in await self.worker.complete(seqs)]
        pass_count = options.mc_passes or 1
        return [texts[start : start + pass_count] for start in range(0, len(texts), pass_count)]

    def _get_info_details(self) -> dict[str, Any]:
        return {"dropout": self._config.dropout}

    def _derive_max_length(self) -> int:
        """Return the token limit of a sequence, from the config, the model's context and the KV cache's capacity."""
        limit = min(get_context_length(self.network.config), self.worker.capacity_tokens)
        rope_parameters = getattr(self.network.config, "rope_parameters", None) or {}
        if rope_parameters.get("rope_type") == "longrope":
            # One longer sequence would switch the RoPE scaling factors of its whole batch.
            limit = min(limit, rope_parameters["original_max_position_embeddings"])
        return resolve_max_length(self._config.max_length, limit, limit)

    def _build_choices(self, request: ChatRequest | CompletionRequest) -> list[ChoiceState]:
        """Tokenize `request` and return the state of each of its choices. This blocks, so use a thread."""
        if isinstance(request, ChatRequest):
            choices = build_chat_choices(self._context, request)
        else:
            choices = build_completion_choices(self._context, request)
        logprob_count = sum(choice.max_logprob_count for choice in choices)
        if logprob_count > _MAX_LOGPROB_COUNT:
            raise RequestTooLargeError(
                f"logprobs: {logprob_count:,} would be over the limit of {_MAX_LOGPROB_COUNT:,}; lower max_tokens or n"
            )
        if logprob_count:
            self._context.grammars.load()  # otherwise the first logprob would load the vocabulary on the event loop
        return choices

    async def _decode_choices(self, choices: list[ChoiceState]) -> list[Output]:
        """Run `choices` to completion, and return one output for each."""
        deltas = await self.worker.complete([choice.seq for choice in choices])
        return await run_in_thread(lambda: [choices[delta.index].build_output(delta) for delta in deltas])

    async def _generate_unvalidated(self, request: ChatRequest) -> list[Output]:
        """Like `complete`, but without schema validation. `OutputValidator` retries invalid tool calls with this."""
        choices = await run_in_thread(lambda: self._build_choices(request))
        return await self._decode_choices(choices)

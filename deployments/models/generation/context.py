"""The properties of a loaded checkpoint that determine how a request becomes sequences."""

from dataclasses import dataclass

from transformers import GenerationConfig

from deployments.engine.decode.grammar import GrammarCompiler
from deployments.engine.decode.sequence import SamplingParams
from deployments.engine.tokenizer import TextTokenizer
from deployments.models.generation.reply.format import ReplyFormat

_CONTENT_PLACEHOLDER = "\0"


@dataclass(frozen=True)
class GenerationContext:
    tokenizer: TextTokenizer
    grammars: GrammarCompiler
    reply_format: ReplyFormat
    stop_ids: frozenset[int]
    default_params: SamplingParams
    max_length: int  # in tokens, of the prompt and the output together
    vocab_size: int
    is_low_precision: bool  # activations are rounded to 16 or 8 bits


def get_default_sampling_params(generation_config: GenerationConfig) -> SamplingParams:
    """Return the checkpoint's sampling defaults. Without `do_sample`, only its `repetition_penalty` is used."""
    repetition_penalty = generation_config.repetition_penalty or 1.0
    if not generation_config.do_sample:
        return SamplingParams(temperature=1.0, top_p=1.0, top_k=0, min_p=0.0, repetition_penalty=repetition_penalty)
    return SamplingParams(
        temperature=generation_config.temperature or 1.0,
        top_p=generation_config.top_p or 1.0,
        top_k=generation_config.top_k or 0,
        min_p=generation_config.min_p or 0.0,
        repetition_penalty=repetition_penalty,
    )


def find_stop_ids(tokenizer: TextTokenizer, eos_token_id: int | list[int] | None) -> frozenset[int]:
    """Return the union of `eos_token_id`, the tokenizer's EOS and the chat template's end-of-turn token."""
    candidates = set(eos_token_id) if isinstance(eos_token_id, list) else {eos_token_id}
    candidates.add(tokenizer.hf_tokenizer.eos_token_id)
    stop_ids = {token_id for token_id in candidates if token_id is not None}
    if tokenizer.has_chat_template:
        # Render a placeholder reply: a control token directly after it is the end-of-turn token.
        messages = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": _CONTENT_PLACEHOLDER},
            {"role": "user", "content": "b"},
        ]
        text_after_content = tokenizer.apply_chat_template(messages).split(_CONTENT_PLACEHOLDER)[-1]
        [token_ids] = tokenizer.encode_untrusted([text_after_content], 1)
        stop_ids |= tokenizer.control_ids.intersection(token_ids[:1])
    return frozenset(stop_ids)

"""Turns a tokenized prompt and a request's sampling options into sequences."""

import secrets
from collections.abc import Callable
from dataclasses import fields, replace

from deployments.common.errors import ContextLengthError
from deployments.engine.decode.detokenizer import Detokenizer
from deployments.engine.decode.grammar import Grammar
from deployments.engine.decode.sequence import SamplingParams, Sequence
from deployments.engine.tokenizer import TextTokenizer
from deployments.models.generation.context import GenerationContext
from deployments.schemas.generation.sampling import SamplingOptions

DETOKENIZER_PREFIX_LENGTH = 4  # prompt tokens that the detokenizer needs to keep the output's leading space
# The request fields that are copied to the `SamplingParams` field of the same name.
_SAMPLING_FIELDS = ({field.name for field in fields(SamplingParams)} & SamplingOptions.model_fields.keys()) - {"seed"}


def build_sequences(
    context: GenerationContext,
    request: SamplingOptions,
    prompt_ids: list[int],
    *,
    max_tokens: int,
    grammar: Grammar | None,
    create_detokenizer: Callable[[], Detokenizer],
    logprobs: int | None,
    prompt_logprobs: bool = False,
) -> list[Sequence]:
    """Return `request.n` sequences for one prompt, which differ only in their seeds."""
    validate_token_ids(context.tokenizer, list(request.logit_bias), "logit_bias")
    validate_token_ids(context.tokenizer, request.stop_token_ids, "stop_token_ids")
    params = replace(
        context.default_params,
        **request.model_dump(include=_SAMPLING_FIELDS, exclude_none=True),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        # Low precision amplifies the rounding differences that prefix caching and speculative decoding cause.
        batch_invariant=context.is_low_precision and request.seed is not None,
    )
    params = replace(params, top_k=min(max(params.top_k, 0), context.vocab_size))
    stop_ids = frozenset(request.stop_token_ids)
    if not request.ignore_eos:
        stop_ids |= context.stop_ids
    seed = resolve_seed(request.seed)
    max_new_tokens = min(max_tokens, context.max_length - len(prompt_ids))
    seqs = []
    for choice_index in range(request.n):
        choice_params = replace(params, seed=(seed, choice_index))
        seqs.append(Sequence(prompt_ids, max_new_tokens, choice_params, stop_ids, create_detokenizer(), grammar))
    return seqs


def resolve_seed(requested_seed: int | None) -> int:
    """Return `requested_seed` as an unsigned 64-bit integer, or a random seed if it is None."""
    return secrets.randbits(63) if requested_seed is None else requested_seed % 2**64


def validate_token_ids(tokenizer: TextTokenizer, token_ids: list[int], field: str) -> None:
    """Raise `BadRequestError`, naming `field`, if an id is outside the vocabulary or the embedding table."""
    tokenizer.check_token_ids(token_ids, field)
    tokenizer.check_embeddable(token_ids, field)


def build_context_length_error(max_length: int, field: str) -> ContextLengthError:
    """Return a context length error in OpenAI's wording, which clients match to fall back to a larger model."""
    return ContextLengthError(f"This model's maximum context length is {max_length} tokens. Shorten the {field}.")

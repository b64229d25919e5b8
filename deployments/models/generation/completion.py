"""Turns a text completion request into choices."""

from functools import partial

from deployments.common.errors import BadRequestError
from deployments.engine.decode.detokenizer import Detokenizer
from deployments.engine.tokenizer import exceeds_length
from deployments.models.generation.choice import ChoiceState
from deployments.models.generation.context import GenerationContext
from deployments.models.generation.reply.grammar import compile_constraint
from deployments.models.generation.sampling import (
    DETOKENIZER_PREFIX_LENGTH,
    build_context_length_error,
    build_sequences,
    validate_token_ids,
)
from deployments.schemas.generation.completion import CompletionRequest


def build_completion_choices(context: GenerationContext, request: CompletionRequest) -> list[ChoiceState]:
    """Return the state of `request.n` consecutive choices for each prompt."""
    grammar = None
    if constraint := request.constraint:
        grammar = context.grammars.compile("start: @constraint", constraint.field, compile_constraint(constraint))
    choices = []
    for prompt in request.prompt:
        prompt_ids = _encode_prompt(context, request, prompt)
        prefix_ids = prompt_ids[-DETOKENIZER_PREFIX_LENGTH:]
        echo_text = ""
        if request.echo:
            echo_text = prompt if isinstance(prompt, str) else context.tokenizer.backend_tokenizer.decode(prompt)
        seqs = build_sequences(
            context,
            request,
            prompt_ids,
            max_tokens=request.max_tokens,
            grammar=grammar,
            create_detokenizer=partial(
                Detokenizer, context.tokenizer.backend_tokenizer, request.stop, None, prefix_ids
            ),
            logprobs=request.logprobs,
            prompt_logprobs=request.echo and request.logprobs is not None,
        )
        choices += [ChoiceState(seq, context.grammars.get_token_bytes, echo_text=echo_text) for seq in seqs]
    return choices


def _encode_prompt(context: GenerationContext, request: CompletionRequest, prompt: str | list[int]) -> list[int]:
    """Return the token ids of `prompt`, or raise if it is empty, too long or has an invalid id.

    The client writes the whole prompt, so control tokens in it are parsed.
    """
    tokenizer = context.tokenizer
    max_prompt_tokens = context.max_length - 1 if request.max_tokens else context.max_length
    content_ids = tokenizer.encode_trusted([prompt], max_prompt_tokens)[0] if isinstance(prompt, str) else prompt
    prompt_ids = content_ids
    if isinstance(prompt, str) and request.add_special_tokens:
        prompt_ids = tokenizer.add_special_tokens(content_ids).ids
    if exceeds_length(content_ids, max_prompt_tokens) or len(prompt_ids) > max_prompt_tokens:
        raise build_context_length_error(context.max_length, "prompt")
    if not prompt_ids:
        raise BadRequestError("prompt: must contain at least one token")
    validate_token_ids(tokenizer, prompt_ids, "prompt")
    return prompt_ids

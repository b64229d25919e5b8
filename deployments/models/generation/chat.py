"""Turns a chat request into choices."""

from functools import partial

from deployments.common.errors import BadRequestError
from deployments.engine.decode.detokenizer import Detokenizer
from deployments.models.generation.chat_prompt import build_template_inputs, encode_chat
from deployments.models.generation.choice import ChoiceState
from deployments.models.generation.context import GenerationContext
from deployments.models.generation.reply.grammar import compile_reply_grammar
from deployments.models.generation.reply.parser import ReplyParser
from deployments.models.generation.sampling import (
    DETOKENIZER_PREFIX_LENGTH,
    build_context_length_error,
    build_sequences,
)
from deployments.schemas.generation.chat import ChatRequest


def build_chat_choices(context: GenerationContext, request: ChatRequest) -> list[ChoiceState]:
    """Apply the chat template, compile any grammar, and return the state of each of the `request.n` choices."""
    reply_format = context.reply_format
    prompt_ids = _encode_prompt(context, request)
    tool_names = [tool.name for tool in request.callable_tools]
    in_reasoning = reply_format.ends_in_reasoning(prompt_ids)
    markers = reply_format.get_markers(include_tool_calls=bool(tool_names))
    prefix_ids = prompt_ids[-DETOKENIZER_PREFIX_LENGTH:] if request.continue_final_message else []
    seqs = build_sequences(
        context,
        request,
        prompt_ids,
        max_tokens=request.max_completion_tokens or request.max_tokens or context.max_length,
        grammar=compile_reply_grammar(request, reply_format, context.grammars, in_reasoning),
        create_detokenizer=partial(Detokenizer, context.tokenizer.backend_tokenizer, request.stop, markers, prefix_ids),
        logprobs=request.top_logprobs if request.logprobs else None,
    )
    return [
        ChoiceState(
            seq,
            context.grammars.get_token_bytes,
            parser=ReplyParser(reply_format, tool_names, in_reasoning),
            include_reasoning=request.include_reasoning,
        )
        for seq in seqs
    ]


def _encode_prompt(context: GenerationContext, request: ChatRequest) -> list[int]:
    """Return the token ids of the rendered messages. Raise if there are none, or no output token would fit."""
    messages, template_kwargs = build_template_inputs(request, context.reply_format)
    prompt_ids = encode_chat(context.tokenizer, messages, template_kwargs, context.max_length - 1, "messages")
    if prompt_ids is None:
        raise build_context_length_error(context.max_length, "messages")
    if not prompt_ids:
        raise BadRequestError("messages: the model's chat template renders them as an empty prompt")
    return prompt_ids

"""Turns the chunks of a narrative into sequences: one greedy pass for each chunk, or several MC Dropout passes."""

from dataclasses import replace

from deployments.beliefs.events import describe_events
from deployments.beliefs.layout import build_layout_grammar
from deployments.common.errors import ContextLengthError
from deployments.config.models.generator import GeneratorConfig
from deployments.engine.decode.detokenizer import Detokenizer
from deployments.engine.decode.sequence import Sequence
from deployments.engine.tokenizer import check_character_count
from deployments.models.generation.chat_prompt import TemplateMessage, encode_chat
from deployments.models.generation.context import GenerationContext
from deployments.models.generation.sampling import resolve_seed
from deployments.schemas.beliefs import BeliefOptions

_MAX_PROMPT_TOKENS = 2048
_MC_TEMPERATURE = 0.7
_MC_TOP_P = 0.9


def build_belief_sequences(
    context: GenerationContext, config: GeneratorConfig, chunks: list[str], options: BeliefOptions
) -> list[Sequence]:
    """Return the sequences that generate the model's beliefs (its statements) about each chunk of a narrative.

    A chunk gets one greedy sequence, or `options.mc_passes` consecutive ones that are sampled with dropout.
    Raise ContextLengthError if a chunk's prompt is too long.
    """
    max_prompt_tokens = min(_MAX_PROMPT_TOKENS, context.max_length - 1)
    if options.mc_passes:
        params = replace(context.default_params, temperature=_MC_TEMPERATURE, top_p=_MC_TOP_P, dropout=True)
    else:
        params = replace(context.default_params, temperature=0)
    seed = resolve_seed(options.seed)
    seqs = []
    for chunk_index, chunk in enumerate(chunks):
        check_character_count(len(chunk), max_prompt_tokens, "inputs")
        prompt_ids = encode_chat(context.tokenizer, _build_messages(config, chunk), {}, max_prompt_tokens, "inputs")
        if prompt_ids is None:
            subject = f"chunk {chunk_index}" if options.mode == "batch" else "use mode batch, since the narrative"
            raise ContextLengthError(
                f"{subject} and the instruction are longer than the limit of {max_prompt_tokens} tokens"
            )
        grammar = None
        if config.constrain_beliefs:
            grammar = context.grammars.compile(build_layout_grammar(chunk), "inputs")
        max_new_tokens = min(options.max_new_tokens, context.max_length - len(prompt_ids))
        for pass_index in range(options.mc_passes or 1):
            pass_params = replace(params, seed=(seed, pass_index))
            detokenizer = Detokenizer(context.tokenizer.backend_tokenizer, [])
            seqs.append(Sequence(prompt_ids, max_new_tokens, pass_params, context.stop_ids, detokenizer, grammar))
    return seqs


def _build_messages(config: GeneratorConfig, chunk: str) -> list[TemplateMessage]:
    """Return the few-shot prompt if `config` has one and `chunk` is in the narrative format, else the instruction."""
    if config.guided:
        history = describe_events(chunk)
        if history:
            return config.guided.build_messages(history)
    return [{"role": "user", "content": f"{config.instruction}\n\n{chunk}"}]

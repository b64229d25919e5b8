"""The fields of OpenAI, vLLM, llama.cpp, Cohere, Jina and Voyage that affect a result and are not implemented.

Their other fields, such as `priority` and `prediction`, do not affect it, and are ignored like any unknown field.
"""

from deployments.schemas.unknown_fields import DEFAULT_NEUTRAL_VALUES, UnsupportedField


def _define_fields(
    feature: str, *names: str, neutral: tuple[object, ...] = DEFAULT_NEUTRAL_VALUES
) -> dict[str, UnsupportedField]:
    """Map each field name to an `UnsupportedField` for `feature`, which accepts only the `neutral` values."""
    return dict.fromkeys(names, UnsupportedField(feature, neutral))


_UNLIMITED = (-1,)

GENERATION = {
    **_define_fields("beam search", "use_beam_search"),
    **_define_fields("beam search", "length_penalty", neutral=(1,)),
    **_define_fields("choosing the best of several", "best_of", neutral=(1,)),
    **_define_fields("prompt truncation", "truncate_prompt_tokens", neutral=_UNLIMITED),
    **_define_fields("a list of allowed or banned tokens beside logit_bias", "allowed_token_ids", "bad_words"),
    **_define_fields("keeping a stop string in the output", "include_stop_str_in_output"),
    **_define_fields("keeping special tokens in the output", "skip_special_tokens", neutral=(True,)),
    **_define_fields("this form of logprobs", "prompt_logprobs", "logprob_token_ids", neutral=([],)),
    **_define_fields("this form of logprobs", "n_probs", "post_sampling_probs"),
    **_define_fields("returning token ids", "return_token_ids", "return_tokens_as_token_ids", "return_tokens"),
    **_define_fields("returning the rendered prompt", "return_prompt_text"),
    **_define_fields("a budget for thinking", "thinking_token_budget", "reasoning_budget", neutral=_UNLIMITED),
    **_define_fields("this name for max_tokens", "n_predict", "max_new_tokens", neutral=_UNLIMITED),
    **_define_fields("ending on repetition", "repetition_detection"),
    **_define_fields("watermarking", "watermarking"),
    **_define_fields(
        "a custom extension", "logits_processors", "vllm_xargs", "kv_transfer_params", "ec_transfer_params"
    ),
    **_define_fields("a structural tag", "structural_tag"),
    **_define_fields("a whitespace pattern", "guided_whitespace_pattern"),
    **_define_fields("LoRA", "lora"),
    **_define_fields("this sampler", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"),
    **_define_fields("this sampler", "typical_p", "tfs_z", neutral=(1,)),
    **_define_fields("this sampler", "top_n_sigma", neutral=(-1, 0)),
}
CHAT = GENERATION | {
    **_define_fields("audio output", "audio"),
    **_define_fields("audio output", "modalities", neutral=([], ["text"])),
    **_define_fields("storing a completion", "store"),
    **_define_fields("web search", "web_search_options", neutral=()),
    **_define_fields("moderation", "moderation"),
    **_define_fields("choosing a verbosity", "verbosity", neutral=("medium",)),
    **_define_fields("this older form of tools", "functions"),
    **_define_fields("this older form of tool_choice", "function_call", neutral=("none", "auto")),
    **_define_fields("a template from the request", "chat_template"),
    **_define_fields("giving documents to the template", "documents"),
    **_define_fields("adding special tokens to the template's", "add_special_tokens"),
    **_define_fields("echoing a message", "echo"),
}
COMPLETION = GENERATION | {
    **_define_fields("filling in before a suffix", "suffix"),
    **_define_fields("a prompt of vectors", "prompt_embeds"),
    **_define_fields("this name for logprobs", "top_logprobs"),
}

POOLING = _define_fields("leaving out special tokens", "add_special_tokens", neutral=(True,)) | _define_fields(
    "chat input", "messages"
)
EMBEDDINGS = POOLING | {
    **_define_fields("image and audio input", "modality", neutral=("text",)),
    **_define_fields("this name for dimensions", "truncate_dim"),
    **_define_fields("late chunking", "late_chunking"),
    **_define_fields("multi-vector output on this route", "return_multivector"),
    **_define_fields("output that is not float32", "embed_dtype", "output_dtype", neutral=("float", "float32")),
    **_define_fields("big-endian output", "endianness", neutral=("native", "little")),
    **_define_fields("this form of embedding request", "embedding_types", neutral=([], ["float"])),
    **_define_fields("an instruction from the request", "instruction"),
}
RERANK = POOLING | {
    **_define_fields("scoring a document in chunks", "max_chunks_per_doc", neutral=(1,)),
    **_define_fields("truncating only the query", "max_tokens_per_query"),
    **_define_fields("returning relevant spans", "relevant_spans"),
    **_define_fields("returning embeddings", "return_embeddings"),
    **_define_fields("a reranker's chat template", "chat_template", "chat_template_kwargs"),
}

# Two cards: one L4 (24 GB) and one L40S (48 GB). The fractions leave 0.5 GB for each replica's CUDA context.
# Gemma and Llama are gated: accept their licences and set HF_TOKEN.
require_gpu: true
require_api_key: true
require_admin_key: true

models:
  embedder:
    kind: embedder
    model: BAAI/bge-large-en-v1.5
    dtype: float16
    gpu: 0.12
    accelerator_type: L4

  reranker:
    kind: reranker
    model: SriRamanaAtmic/AtmicReRanker
    gpu: 0.12
    accelerator_type: L4

  llm-reranker:
    kind: llm-reranker
    model: Qwen/Qwen3-Reranker-0.6B
    dtype: bfloat16
    gpu: 0.23
    accelerator_type: L4

  staged-reranker:
    kind: staged
    shortlist: reranker
    rerank: llm-reranker
    depth: 20

  generator:
    kind: generator
    model: google/gemma-2b-it  # or its fine-tune, Dyssonance/seng-beliefs
    constrain_beliefs: true  # leave this out for the fine-tune
    gpu: 0.39
    accelerator_type: L4

  nli:  # /v1/answer uses it for a second opinion on each sentence
    kind: classifier
    model: cross-encoder/nli-deberta-v3-xsmall
    gpu: 0.03
    accelerator_type: L4

  verifier:
    kind: verifier
    # Names both models, the quantization and the answer tokens. Its thresholds load as the task
    # `published`, and hold only for the CERTA paper's clinical prompts.
    certa: lazem/Llama-3-8B-CERTA-NF4
    stand_in:
      dtype: bfloat16
      gpu: 0.33
      accelerator_type: L40S
    reference:
      dtype: bfloat16
      gpu: 0.62
      accelerator_type: L40S
    tasks:
      sentence-support:
        chat: true
        template: "Text: {source}\n\nSentence: {sentence}\n\nDoes the text support the sentence? Answer YES or NO."

answer:
  prompt: |-
    {sources}

    Using only the text above, answer in one or two full sentences: {query}

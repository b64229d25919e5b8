# Two cards: one L4 (24 GB) and one L40S (48 GB). The fractions on each add up to 1.
# Gemma and Llama are gated: accept their licences and set HF_TOKEN.
require_gpu: true
require_api_key: true

models:
  embedder:
    kind: embedder
    model: BAAI/bge-large-en-v1.5
    gpu: 0.14
    accelerator_type: L4

  reranker:
    kind: reranker
    model: SriRamanaAtmic/AtmicReRanker
    gpu: 0.14
    accelerator_type: L4

  llm-reranker:
    kind: llm-reranker
    model: Qwen/Qwen3-Reranker-0.6B
    gpu: 0.3
    accelerator_type: L4

  staged-reranker:
    kind: staged
    shortlist: reranker
    rerank: llm-reranker
    depth: 20

  generator:
    kind: generator
    model: google/gemma-2b-it  # or its fine-tune, Dyssonance/seng-beliefs
    gpu: 0.42
    accelerator_type: L4

  verifier:
    kind: verifier
    # Names both models, the quantization and the answer tokens. Its thresholds load as the task
    # `published`, and hold only for the CERTA paper's clinical prompts.
    certa: AliLazem/CERTA-Llama-3-8B-NF4
    stand_in:
      dtype: bfloat16
      gpu: 0.35
      accelerator_type: L40S
    reference:
      dtype: bfloat16
      gpu: 0.65
      accelerator_type: L40S
    tasks:
      sentence-support:
        chat: true
        template: "Text: {source}\n\nSentence: {sentence}\n\nDoes the text support the sentence? Answer YES or NO."

answer:
  prompt: |-
    {sources}

    Using only the text above, answer in one or two full sentences: {query}

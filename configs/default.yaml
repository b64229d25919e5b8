# Small models that run anywhere. On a cluster with a GPU they share one card, and leave a fifth of it for
# their CUDA contexts. A model that has no usable GPU, or does not fit its share, runs on the CPU.
models:
  embedder:
    kind: embedder
    model: sentence-transformers/all-MiniLM-L6-v2
    gpu: 0.06

  reranker:
    kind: reranker
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    gpu: 0.06

  llm-reranker:
    kind: llm-reranker
    model: google/flan-t5-base
    gpu: 0.15

  staged-reranker:
    kind: staged
    shortlist: reranker
    rerank: llm-reranker
    depth: 20  # on SciFact, a depth of 5 ranks worse than `reranker` alone

  generator:
    kind: generator
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    gpu: 0.24
    constrain_beliefs: true  # this model was not fine-tuned to the belief layout
    dropout: 0.02  # at the usual 0.1, a model this small writes noise

  nli:  # /v1/answer uses it for a second opinion on each sentence
    kind: classifier
    model: cross-encoder/nli-deberta-v3-xsmall
    gpu: 0.03

  verifier:
    kind: verifier
    answers: {positive: "yes", negative: "no"}
    stand_in:
      model: google/flan-t5-base
      revision: 7bcac572ce56db69c1ea7c8af255c5d7c9672fc2
      quantization: w7a8  # saves time on an x86-64 CPU; elsewhere it gives the same decisions, no faster
      dtype: float32
      gpu: 0.09
    reference:
      model: google/flan-t5-base
      revision: 7bcac572ce56db69c1ea7c8af255c5d7c9672fc2
      dtype: float32
      gpu: 0.15
    tasks:
      passage-question:
        template: "{passage}\n\nQuestion: {question}?\nAnswer yes or no."
        certificate: certificates/passage-question-w7a8.json  # holds for questions like BoolQ's
      sentence-support:
        template: "{source}\n\nDoes the text above say that {sentence}\nAnswer yes or no."

answer:
  prompt: |-
    {sources}

    Using only the text above, answer in one or two full sentences: {query}

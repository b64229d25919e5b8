# How each LLM reranker is prompted. The pieces are tokenised apart, and only the document is ever cut.
qwen3-reranker:
  source: README of github.com/QwenLM/Qwen3-Embedding, transformers usage
  models: [Qwen/Qwen3-Reranker-0.6B, Qwen/Qwen3-Reranker-4B, Qwen/Qwen3-Reranker-8B]
  prefix: ["<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"]
  body: "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
  suffix: ["<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"]
  system: >-
    Judge whether the Document meets the requirements based on the Query and the Instruct provided.
    Note that the answer can only be "yes" or "no".
  instruction: Given a web search query, retrieve relevant passages that answer the query
  positive: "yes"
  negative: "no"
  max_length: 8192

bge-reranker-gemma:
  source: github.com/FlagOpen/FlagEmbedding, inference/reranker/decoder_only/base.py
  models: [BAAI/bge-reranker-v2-gemma]
  prefix: ["<bos>", "A: {query}", "\n"]
  body: "B: {document}"
  suffix: ["\n", "{instruction}"]
  instruction: >-
    Given a query A and a passage B, determine whether the passage contains an answer to the query
    by providing a prediction of either 'Yes' or 'No'.
  positive: "Yes"

monot5:
  source: Nogueira et al. 2020, Document Ranking with a Pretrained Sequence-to-Sequence Model
  models:
    - castorini/monot5-small-msmarco-10k
    - castorini/monot5-base-msmarco
    - castorini/monot5-base-msmarco-10k
    - castorini/monot5-large-msmarco
    - castorini/monot5-large-msmarco-10k
    - castorini/monot5-3b-msmarco
    - castorini/monot5-3b-msmarco-10k
  body: "Query: {query} Document: {document}"
  suffix: ["Relevant:</s>"]
  positive: "true"
  negative: "false"

yes-no:
  source: Appellate's own question, for any instruction-tuned model
  models:
    - google/flan-t5-small
    - google/flan-t5-base
    - google/flan-t5-large
    - google/flan-t5-xl
    - google/flan-t5-xxl
  wrap: true
  body: "Query: {query}\n\nDocument: {document}"
  suffix: ["\n\n{instruction} Answer yes or no."]
  instruction: Is the document relevant to the query?
  positive: "yes"
  negative: "no"

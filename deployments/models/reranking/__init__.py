"""Cross-encoder and LLM rerankers."""

"""The paged KV cache: its tensors, and the allocation of its blocks."""

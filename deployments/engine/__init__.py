"""Loading, batching, packing, attention and decoding."""

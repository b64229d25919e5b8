"""The attention function that is registered with transformers, and its backends."""

"""Batching and execution for models that need one forward pass for each input."""

"""The text generation model."""

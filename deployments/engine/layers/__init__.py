"""Linear layers built on private torch operators, and the code that patches them into transformers models."""

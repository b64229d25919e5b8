"""Narratives of git history, and the beliefs that a model infers from them."""

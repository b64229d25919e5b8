"""Schemas of chat and text completion."""

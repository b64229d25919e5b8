"""Errors, logging and the request context."""

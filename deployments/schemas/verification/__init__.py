"""Schemas of tasks, certificates and verification."""

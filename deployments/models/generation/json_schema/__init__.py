"""Callers' JSON Schemas: compilation to grammar rules, and validation of the generated output."""

"""Reads and writes CSV, TSV, xlsx and JSONL files."""

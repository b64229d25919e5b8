"""The `appellate` command."""

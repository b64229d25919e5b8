"""Helpers, baselines and peer servers that the benchmark commands share."""

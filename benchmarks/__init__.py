"""Benchmark commands. Run one with `python -m benchmarks.NAME`; docs/performance.md reports the results."""

"""Command-line arguments that the benchmarks share."""

import argparse
from pathlib import Path


def build_parser(description: str, has_url: bool = True) -> argparse.ArgumentParser:
    """Return a parser with the `data` argument, and with `--url` if `has_url`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the data directory that docs/performance.md describes")
    if has_url:
        add_url_argument(parser)
    return parser


def add_url_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="a running service with the default config")

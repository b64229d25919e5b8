"""Streams the lines of a UTF-8 file."""

import re
from collections.abc import Iterator
from pathlib import Path

from deployments.common.errors import SetupError

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def iter_lines(path: Path) -> Iterator[str]:
    """Yield the file's lines, without a BOM. Raise SetupError at the first line that is not UTF-8."""
    # A strict decoder fails on a whole buffer. With surrogateescape, the error can name the line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for line_number, line in enumerate(file, 1):
            if not line.isascii() and _ESCAPED_BYTE.search(line):
                raise SetupError(f"{path}, line {line_number}: this is not UTF-8; save the file as UTF-8")
            yield line

"""Streams rows from JSONL, CSV, TSV and xlsx files. A row that cannot be parsed is reported, never dropped."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deployments.common.errors import SetupError
from deployments.tables.delimited import iter_delimited_rows
from deployments.tables.rows import RequiredColumns, Row
from deployments.tables.text_lines import iter_lines
from deployments.tables.workbooks import iter_workbook_rows


def iter_rows(path: Path, required_columns: RequiredColumns) -> Iterator[Row]:
    """Yield every row. An error confined to one row is its `parse_error`; any other raises `SetupError`."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers", ".parquet"):
        raise SetupError(f"{path}: save it as xlsx, CSV or JSONL")
    if path.is_fifo():
        raise SetupError(f"{path} is a pipe, but the input is read more than once; save it to a file")
    if suffix in (".xlsx", ".xlsm"):
        rows = iter_workbook_rows(path, required_columns)
    elif suffix in (".jsonl", ".ndjson", ".json") or _starts_with_json_object(path):
        rows = _iter_json_rows(path)
    else:
        rows = iter_delimited_rows(path, required_columns)
    first_row = next(rows, None)
    if first_row is None:
        raise SetupError(f"{path} has no rows")
    yield first_row
    yield from rows


def read_rows(path: Path, required_columns: RequiredColumns) -> list[Row]:
    """Return a whole table, or raise its first error. A multi-column header repeated by concatenation is skipped."""
    rows = []
    for row in iter_rows(path, required_columns):
        if row.parse_error:
            raise row.create_error(row.parse_error)
        if not row.equals_header or len(row.cells) == 1:
            rows.append(row)
    if not rows:
        raise SetupError(f"{path} has no rows")
    return rows


def _starts_with_json_object(path: Path) -> bool:
    first_line = next((line for line in iter_lines(path) if line.strip()), "")
    return first_line.lstrip().startswith("{")


def _iter_json_rows(path: Path) -> Iterator[Row]:
    decoder = json.JSONDecoder(object_pairs_hook=_build_json_object)
    for line_number, line in enumerate(iter_lines(path), 1):
        if not line.strip():
            continue
        row = Row(path, line_number, {})
        try:
            cells = decoder.decode(line)
            if "\\u" in line:
                json.dumps(cells, ensure_ascii=False).encode()  # raises on an unpaired surrogate
        except (ValueError, RecursionError) as error:
            row.parse_error = f"each line must be one JSON object ({getattr(error, 'msg', error)})"
        else:
            if isinstance(cells, dict):
                row.cells = cells
            else:
                row.parse_error = "each line must be one JSON object"
        yield row


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        raise ValueError("duplicate key")
    return content

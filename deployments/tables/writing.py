"""Streams rows to JSONL, CSV, TSV and xlsx files. A spreadsheet never evaluates a user's text as a formula."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from deployments.common.errors import SetupError
from deployments.tables.number_formats import Formatted
from deployments.tables.rows import Row
from deployments.tables.workbooks import write_workbook

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_MAX_XLSX_CELL_LENGTH = 32_767
_MAX_XLSX_DATA_ROWS = 1_048_575
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


@contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as file:
        file.write(content)


def check_output_path(path: Path) -> None:
    if path.suffix.lower() not in (".jsonl", ".xlsx", *_DELIMITERS):
        raise SetupError(f"{path}: the name must end in .jsonl, .csv, .tsv or .xlsx")
    if path.is_dir():
        raise SetupError(f"{path} is a directory")


def check_xlsx_limits(row: Row, row_count: int) -> None:
    """Raise if `row`, as data row number `row_count`, does not fit in a worksheet."""
    if row_count > _MAX_XLSX_DATA_ROWS:
        raise row.create_error(f"xlsx output holds at most {_MAX_XLSX_DATA_ROWS:,} rows; use .csv")
    if any(len(str(value)) > _MAX_XLSX_CELL_LENGTH for value in row.cells.values()):
        raise row.create_error(
            f"a cell has over {_MAX_XLSX_CELL_LENGTH} characters, too many for xlsx output; use .csv"
        )


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    columns = dict.fromkeys(column for row in rows for column in row)
    stream_rows(path, list(columns), rows)


def stream_rows(path: Path, columns: list[str], rows: Iterable[dict[str, Any]]) -> None:
    """Write `rows` atomically, in the format of `path`'s suffix. JSONL ignores `columns`, and keeps each row's keys."""
    suffix = path.suffix.lower()
    with open_atomically(path) as file:
        if suffix == ".jsonl":
            _write_json_lines(file, rows)
        elif suffix == ".xlsx":
            write_workbook(file, _iter_records(columns, rows))
        else:
            _write_delimited(file, _iter_records(columns, rows), _DELIMITERS[suffix])


def _write_json_lines(file: IO[bytes], rows: Iterable[dict[str, Any]]) -> None:
    encoder = json.JSONEncoder(ensure_ascii=False, default=_convert_cell_to_json)
    for row in rows:
        file.write(f"{encoder.encode(row)}\n".encode())


def _convert_cell_to_json(cell: Formatted) -> Any:
    """Keep a number or a boolean that has no number format. Any other cell becomes its displayed text."""
    if cell.number_format == "General" and isinstance(cell.value, int | float):
        return cell.value
    return str(cell)


def _iter_records(columns: list[str], rows: Iterable[dict[str, Any]]) -> Iterator[list[Any]]:
    yield columns
    for row in rows:
        yield [_serialize_nested_value(row.get(column)) for column in columns]


def _serialize_nested_value(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _write_delimited(file: IO[bytes], records: Iterable[list[Any]], delimiter: str) -> None:
    text_file = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")  # without a BOM, Excel assumes a code page
    writer = csv.writer(text_file, delimiter=delimiter)
    for values in records:
        writer.writerow(map(_escape_formula, values))
    text_file.detach()


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula. Signed numbers are unchanged."""
    if isinstance(value, Formatted):
        value = str(value)
    if not isinstance(value, str) or not value.lstrip().startswith(_FORMULA_PREFIXES):
        return value
    return value if _NUMBER.fullmatch(value.strip()) else f"'{value}"

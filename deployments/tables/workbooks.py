"""Streams rows from and to xlsx files."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell
from openpyxl.utils.escape import unescape

from deployments.common.errors import SetupError
from deployments.tables.number_formats import Formatted
from deployments.tables.rows import (
    Records,
    RequiredColumns,
    Row,
    create_missing_header_error,
    find_header,
    iter_data_rows,
)


def iter_workbook_rows(path: Path, required_columns: RequiredColumns) -> Iterator[Row]:
    """Yield the rows of the only sheet that has the required columns."""
    with _translate_errors(path):
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(workbook):
        headers = {}
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs declare too few rows
            if header := find_header(_iter_records(path, sheet), required_columns):
                headers[sheet.title] = header
        if not headers:
            raise create_missing_header_error(path, required_columns)
        if len(headers) > 1:
            raise SetupError(f"{path}: the sheets {', '.join(headers)} all have the columns; keep one")
        [(title, header)] = headers.items()
        yield from iter_data_rows(path, _iter_records(path, workbook[title]), header)


def write_workbook(file: IO[bytes], records: Iterable[list[Any]]) -> None:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for values in records:
        sheet.append([_create_cell(sheet, value) for value in values])
    workbook.save(file)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # openpyxl has no error class for a damaged file
        raise SetupError(f"{path} cannot be read as xlsx: {error}") from None


def _iter_records(path: Path, sheet: Any) -> Records:
    with _translate_errors(path):
        for line, cells in enumerate(sheet.iter_rows(), 1):
            yield line, [_read_cell(cell) for cell in cells]


def _read_cell(cell: Any) -> str | Formatted | None:
    if cell.value is None:
        return None
    if isinstance(cell.value, str):
        return unescape(cell.value)
    return Formatted(cell.value, cell.number_format)


def _create_cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, Formatted):
        cell = WriteOnlyCell(sheet, value.value)
        cell.number_format = value.number_format
        return cell
    if isinstance(value, str):
        escaped_text = ILLEGAL_CHARACTERS_RE.sub(lambda match: f"_x{ord(match[0]):04X}_", value)
        cell = WriteOnlyCell(sheet, escaped_text)
        cell.data_type = "s"  # never a formula
        return cell
    return value

"""Reads CSV and TSV files. A stray quotation mark never merges rows silently."""

import csv
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from deployments.common.errors import SetupError
from deployments.tables.rows import (
    Header,
    Records,
    RequiredColumns,
    Row,
    create_missing_header_error,
    find_header,
    iter_data_rows,
)
from deployments.tables.text_lines import iter_lines

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\udc80"  # for a one-column file; `iter_lines` never yields this character
_MAX_STRAY_QUOTE_PAIRS = 2  # more pairs that each enclose whole lines, with no other quote between, are not chance
_QUOTED_CELL = re.compile(r' *"((?:[^"]|"")*+)"')


class _Record(NamedTuple):
    line: int
    cells: list[str]
    source_lines: list[str]


def iter_delimited_rows(path: Path, required_columns: RequiredColumns) -> Iterator[Row]:
    csv.field_size_limit(sys.maxsize)
    delimiter, header = _detect_delimiter(path, required_columns)
    records: Records
    if delimiter == "\t" and _has_one_row_per_line(path, header):
        records = _split_tab_separated_lines(path)
    else:
        _check_multiline_cells(path, delimiter, header)
        records = _iter_cells(path, delimiter, strict=True)
    return iter_data_rows(path, records, header)


def _detect_delimiter(path: Path, required_columns: RequiredColumns) -> tuple[str, Header]:
    """Return the delimiter that gives the widest header with the required columns, and that header.

    For a one-column file, the delimiter is _NO_DELIMITER.
    """
    candidates = []
    for delimiter in _DELIMITERS:
        header = find_header(_iter_cells(path, delimiter, strict=False), required_columns)
        if header:
            candidates.append((delimiter, header))
    if not candidates:
        raise create_missing_header_error(path, required_columns)
    delimiter, header = max(candidates, key=lambda candidate: len(candidate[1].names))
    return (delimiter if len(header.names) > 1 else _NO_DELIMITER), header


def _parse_records(path: Path, delimiter: str, strict: bool) -> Iterator[_Record]:
    source_lines = []

    def record_lines() -> Iterator[str]:
        """Yield the file's lines, and append each to `source_lines`. A blank line between records becomes empty."""
        for source_line in iter_lines(path):
            source_lines.append(source_line)
            yield source_line if source_line.strip() or len(source_lines) > 1 else "\n"

    line = 1
    try:
        for cells in csv.reader(record_lines(), delimiter=delimiter, skipinitialspace=True, strict=strict):
            yield _Record(line, cells, source_lines.copy())
            line += len(source_lines)
            source_lines.clear()
    except csv.Error as error:
        raise SetupError(f"{path}, line {line}: a quotation mark is unclosed or misplaced ({error})") from None


def _iter_cells(path: Path, delimiter: str, strict: bool) -> Records:
    return ((record.line, record.cells) for record in _parse_records(path, delimiter, strict))


def _has_one_row_per_line(path: Path, header: Header) -> bool:
    """Whether every line has one tab between each pair of columns. Many programs write TSV with no quoting."""
    lines = islice(iter_lines(path), header.line - 1, None)
    return all(line.count("\t") == len(header.names) - 1 for line in lines if line.strip())


def _split_tab_separated_lines(path: Path) -> Records:
    for line_number, line in enumerate(iter_lines(path), 1):
        yield line_number, [_unquote_cell(cell) for cell in line.removesuffix("\n").split("\t")]


def _unquote_cell(cell: str) -> str:
    match = _QUOTED_CELL.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell.lstrip(" ")


def _check_multiline_cells(path: Path, delimiter: str, header: Header) -> None:
    """Raise if a multiline cell may be several rows between two stray quotation marks.

    Text with commas can resemble CSV rows by chance, so such a cell is accepted if another record shows that the
    file's writer quoted line breaks. Text seldom has tabs, so in a TSV file it is never accepted.
    """
    ambiguous_record = None
    has_deliberate_quoting = False
    has_unquoted_comma = False
    multiline_count = 0
    for record in _parse_records(path, delimiter, strict=True):
        if record.line <= header.line:
            continue
        is_multiline = len(record.source_lines) > 1
        is_ambiguous = is_multiline and _resembles_rows(record, delimiter, len(header.names))
        if is_ambiguous and ambiguous_record is None:
            ambiguous_record = record
        if delimiter == _NO_DELIMITER:
            # With one column, every line resembles a row. A CSV writer quotes each cell that has a comma or a quote.
            text = "".join(record.cells)
            is_quoted = record.source_lines[0].startswith('"')
            has_deliberate_quoting |= is_quoted and ('"' in text or ("," in text and not is_multiline))
            multiline_count += is_multiline
            has_deliberate_quoting |= multiline_count > _MAX_STRAY_QUOTE_PAIRS
            has_unquoted_comma |= not is_quoted and "," in text and path.suffix.lower() != ".tsv"
        elif delimiter != "\t":
            has_deliberate_quoting |= is_multiline and not is_ambiguous
    if ambiguous_record and (has_unquoted_comma or not has_deliberate_quoting):
        last_line = ambiguous_record.line + len(ambiguous_record.source_lines) - 1
        raise SetupError(
            f"{path}, line {ambiguous_record.line}: a quotation mark opens a cell that ends on line {last_line}, but "
            "these lines may be separate rows; if so, quote each text and double the quotation marks inside it, and "
            "if not, save the file as xlsx or JSONL"
        )


def _resembles_rows(record: _Record, delimiter: str, column_count: int) -> bool:
    """Return whether each source line of the multiline `record` has the delimiters of a row of its own."""
    delimiter_counts = [line.count(delimiter) for line in record.source_lines if line.strip()]
    if delimiter == "\t":
        # A row may omit its trailing blank cells, so the counts may differ.
        return min(delimiter_counts) > 0 and any(delimiter in cell for cell in record.cells)
    return set(delimiter_counts) == {column_count - 1}

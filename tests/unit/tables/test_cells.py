"""Cells keep their displayed text through reading and writing."""

from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from deployments.tables.reading import read_rows
from deployments.tables.writing import write_rows

CELLS = [
    (datetime(2026, 3, 4), "yyyy-mm-dd", "2026-03-04"),
    (date(2026, 3, 4), "mm-dd-yy", "2026-03-04"),
    (datetime(2026, 3, 4, 14, 5), 'd mmm yyyy "at" h:mm AM/PM', "4 Mar 2026 at 2:05 PM"),
    (datetime(2026, 3, 4), r"[$-407]dd\.mm\.yy;@", "04.03.26"),
    (time(9, 30, 7), "hh:mm:ss", "09:30:07"),
    (timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
    (0.15, "0%", "15%"),
    (0.12345, "0.00%", "12.35%"),
    (7, "000", "007"),
    (2.5, '0.00 "mg"', "2.50 mg"),
    (-1234.5, "#,##0.00_);(#,##0.00)", "(1,234.50)"),
    (-1234.5, "[$€-407] #,##0", "-€ 1,235"),
    (0, '#,##0;-#,##0;"none"', "none"),
    (1234567, '0.0,,"M"', "1.2M"),
    (0.5, "#.0#", ".5"),
    (0.000123, "0.00E+00", "1.23E-04"),
    (12345, "##0.0E+0", "12.3E+3"),
    (1.5, "# ?/?", "1 1/2"),
    (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
    (0.1 + 0.2, "General", "0.3"),
    (True, "General", "TRUE"),
]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx"])
def test_cell_is_read_and_written_as_displayed(tmp_path, suffix):
    book = openpyxl.Workbook()
    book.active.append(["cell"])
    for line, (value, number_format, _) in enumerate(CELLS, 2):
        book.active.cell(line, 1, value).number_format = number_format
    book.save(tmp_path / "in.xlsx")
    rows = read_rows(tmp_path / "in.xlsx", [["cell"]])
    expected = [text for _, _, text in CELLS]
    assert [row.get_text("cell") for row in rows] == expected
    write_rows(tmp_path / f"out{suffix}", [row.cells for row in rows[:-2]])
    assert [row.get_text("cell").lstrip("'") for row in read_rows(tmp_path / f"out{suffix}", [["cell"]])] == expected[
        :-2
    ]


@pytest.mark.parametrize("suffix", [".xlsx", ".jsonl", ".csv", ".tsv"])
def test_output_escapes_formulas(tmp_path, suffix):
    texts = ["=HYPERLINK(1)", "@sum", "-1.5", 'two\nlines, "quoted"\x0b é']
    write_rows(tmp_path / f"out{suffix}", [{"text": text, "n": 1} for text in texts])
    expected = ["'=HYPERLINK(1)", "'@sum", *texts[2:]] if suffix in (".csv", ".tsv") else texts
    assert [row.get_text("text") for row in read_rows(tmp_path / f"out{suffix}", [["text"]])] == expected

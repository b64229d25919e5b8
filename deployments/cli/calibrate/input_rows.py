"""Reads the file of prompts for `appellate calibrate`. A bad cell is reported, and does not stop the other rows."""

from pathlib import Path
from typing import NamedTuple

from deployments.cascade.calibration.pipeline.inputs import InputRow
from deployments.cascade.calibration.pipeline.remarks import format_lines
from deployments.cli.calibrate.labels import LabelReader
from deployments.cli.prompts import iter_prompts
from deployments.common.errors import SetupError
from deployments.schemas.verification.messages import Decision, Prompt
from deployments.tables.rows import Row


class Columns(NamedTuple):
    group: str | None
    gold: str | None
    answers: str | None


def read_input_rows(
    path: Path, fields: list[str], labels: list[str] | None, columns: Columns
) -> tuple[list[InputRow], list[str]]:
    """Return the usable rows, and remarks on the others. Raise SetupError if most rows or label cells are invalid."""
    usable_rows: list[tuple[Row, Prompt, str]] = []
    errors: dict[int, SetupError] = {}
    for row, prompt in iter_prompts(path, fields, *columns):
        try:
            if isinstance(prompt, SetupError):
                raise prompt
            usable_rows.append((row, prompt, read_group(row, columns.group)))
        except SetupError as error:
            errors[row.line] = error
    if len(errors) > len(usable_rows):
        raise SetupError(f"{errors[min(errors)]}; {len(errors):,} rows in all cannot be read")
    remarks = []
    if errors:
        remarks.append(f"Skipped {len(errors):,} rows with a blank or invalid cell: line {format_lines(errors)}.")

    rows = [row for row, _, _ in usable_rows]
    gold_labels, gold_remarks = _read_label_column(rows, columns.gold, labels)
    answers, answer_remarks = _read_label_column(rows, columns.answers, labels)
    input_rows = [
        InputRow(row.line, prompt, group, gold_labels.get(row.line), answers.get(row.line))
        for row, prompt, group in usable_rows
    ]
    return input_rows, remarks + gold_remarks + answer_remarks


def read_group(row: Row, column: str | None) -> str:
    return row.get_text(column).strip().casefold() if column else ""


def _read_label_column(
    rows: list[Row], column: str | None, labels: list[str] | None
) -> tuple[dict[int, Decision], list[str]]:
    """Return the labels by line, and remarks. A cell that is not a label is ignored; raise SetupError if most are."""
    reader = LabelReader(labels)
    decisions = {}
    errors = {}
    for row in rows:
        try:
            if decision := reader.read_optional_label(row, column):
                decisions[row.line] = decision
        except SetupError as error:
            errors[row.line] = error
    if len(errors) > len(decisions):
        raise errors[min(errors)]
    if not errors:
        return decisions, []
    return decisions, [
        f"{len(errors):,} cells of {column} are not labels, and were ignored: line {format_lines(errors)}."
    ]

"""Reads and writes the file of recorded outputs."""

import math
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deployments.cascade.calibration.calibrate import Record
from deployments.cascade.calibration.pipeline.recording import NO_DECISION, Recording, RecordSet, RowOutputs
from deployments.cascade.calibration.run import Run
from deployments.cli.calibrate.input_rows import read_group
from deployments.cli.calibrate.labels import YES_NO_WORDS, LabelReader, list_distinct_labels
from deployments.common.errors import SetupError, format_validation_errors
from deployments.schemas.verification.task import MAX_LABELS
from deployments.tables.number_formats import Formatted
from deployments.tables.reading import read_rows
from deployments.tables.rows import Row
from deployments.tables.writing import write_atomically, write_rows

RECORDS_FILE = "records.jsonl"
RUN_FILE = "run.json"
GOLD_COLUMN = "gold"
_OUTPUT_COLUMNS = ("decision", "margin", "reference_decision")
_STATUS_COLUMNS = ("excluded", "duplicate_of", "reference_error")
RESERVED_COLUMNS = (*_OUTPUT_COLUMNS, *_STATUS_COLUMNS, "line", "prompt_hash", "fingerprint", GOLD_COLUMN)
_TEXT_COLUMNS = ("inputs", "prompt", "text")  # optional; used only to find duplicates


def write_records(output_directory: Path, recording: Recording, has_gold: bool) -> Path:
    """Write run.json and records.jsonl to `output_directory`, and return the path of the latter."""
    run = recording.run
    fingerprint_hash = run.fingerprint_hash
    lines = []
    for output in recording.outputs:
        row = output.row
        group = {run.group_column: row.group} if run.group_column else {}
        gold = {GOLD_COLUMN: row.gold} if has_gold else {}
        identity = {"line": row.line, "prompt_hash": row.prompt_hash, **group, "fingerprint": fingerprint_hash}
        lines.append(identity | _serialize_outputs(output) | gold)
    write_atomically(output_directory / RUN_FILE, run.model_dump_json(indent=2, by_alias=True).encode())
    write_rows(output_directory / RECORDS_FILE, lines)
    return output_directory / RECORDS_FILE


def read_records(path: Path, group: str | None, labels: list[str] | None = None, gold: str | None = None) -> RecordSet:
    """Read recorded outputs, and the run.json next to them if any. `group` and `gold` are column names."""
    rows = read_rows(path, [[column] for column in (*_OUTPUT_COLUMNS, group, gold) if column])
    has_run_file = "fingerprint" in rows[0].cells and (path.parent / RUN_FILE).exists()
    usable_rows = [row for row in rows if not _is_excluded(row)]
    run = _read_run(path.parent / RUN_FILE, usable_rows) if has_run_file else None
    group = group or (run.group_column if run else None)
    if not usable_rows:
        raise SetupError(f"{path}: every row is excluded")
    labels = run.labels if run else labels or _infer_labels(usable_rows)
    reader = LabelReader(labels)

    def get_line(row: Row) -> int:
        return int(row.cells.get("line", row.line)) if run else row.line

    records = [
        Record(
            prompt_hash=str(row.cells.get("prompt_hash") or ""),
            decision=reader.read_label(row, "decision"),
            margin=_read_margin(row),
            reference_decision=NO_DECISION if _is_refused(row) else reader.read_label(row, "reference_decision"),
            group=read_group(row, group),
            line=get_line(row),
            gold=reader.read_optional_label(row, gold),
        )
        for row in usable_rows
    ]
    duplicate_lines = [get_line(row) for row in rows if _is_excluded(row) and row.cells.get("duplicate_of")]
    excluded_count = len(rows) - len(usable_rows) - len(duplicate_lines)
    texts = [] if run else [row.get(*_TEXT_COLUMNS) for row in usable_rows]
    has_texts = all(text is not None for text in texts)
    return RecordSet(records, labels, run, excluded_count, duplicate_lines, list(map(str, texts)) if has_texts else [])


def _serialize_outputs(output: RowOutputs) -> dict[str, Any]:
    no_outputs = dict.fromkeys(_OUTPUT_COLUMNS)
    if output.duplicate_of is not None:
        return no_outputs | {"excluded": "duplicate", "duplicate_of": output.duplicate_of}
    if output.stand_in.error:
        return no_outputs | {"excluded": str(output.stand_in.error)}
    return {
        "decision": output.stand_in.decision,
        "margin": output.stand_in.margin,
        "reference_decision": output.reference.decision,
        **({"reference_error": output.reference.error.code} if output.reference.error else {}),
    }


def _is_excluded(row: Row) -> bool:
    return bool(row.cells.get("excluded")) and row.get("margin") is None


def _is_refused(row: Row) -> bool:
    return bool(row.cells.get("reference_error")) and row.get("reference_decision") is None


def _infer_labels(rows: list[Row]) -> list[str] | None:
    """Return the distinct answers in `rows`, or None (a YES/NO task) if any is a yes/no word or all are 0 or 1."""
    columns = ("reference_decision", "decision")
    texts = [row.get_text(column).strip() for row in rows if not _is_refused(row) for column in columns]
    labels = list_distinct_labels(texts)
    is_zero_or_one = list_distinct_labels(["0", "1", *labels]) == ["0", "1"]
    if is_zero_or_one or any(label.casefold() in YES_NO_WORDS for label in labels):
        return None
    if not 2 <= len(labels) <= MAX_LABELS:
        raise SetupError(f"{rows[0].path}: a task has 2 to {MAX_LABELS} labels, and these records have {len(labels)}")
    return labels


def _read_run(path: Path, rows: list[Row]) -> Run:
    """Parse run.json. Raise SetupError if it is invalid, or if one of `rows` has another fingerprint."""
    try:
        run = Run.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise SetupError(f"{path}: {format_validation_errors(error.errors())}") from None
    fingerprint_hash = run.fingerprint_hash
    for row in rows:
        if row.cells.get("fingerprint") != fingerprint_hash:
            raise row.create_error(
                f"its fingerprint is not that of {path}; records of different models cannot be mixed"
            )
    return run


def _read_margin(row: Row) -> float:
    cell = row.get("margin")
    text = str(cell.value) if isinstance(cell, Formatted) else row.get_text("margin").strip()  # a format may round it
    try:
        margin = float(text.replace(",", "."))  # a margin is below 1,000, so a comma is a decimal separator
    except ValueError:
        # NaN fails the range check below.
        margin = math.nan
    if not 0 <= margin < math.inf:
        raise row.create_error(f"margin is {text[:40]!r}; it must be a finite number, not below 0")
    return margin

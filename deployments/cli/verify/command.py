"""`appellate verify`. It streams the input three times: to validate it, to send it, and to write the output."""

import sqlite3
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from deployments.cli.client import Client
from deployments.cli.prompts import iter_prompts, list_required_columns
from deployments.cli.verify.journal import Item, Journal, Result
from deployments.cli.verify.migration import import_partial_file
from deployments.cli.verify.sender import FINAL_ERROR_CODES, BatchSender, PendingRow
from deployments.cli.verify.summary import RowCounts, describe_reference_calls
from deployments.common.errors import NoLabelError, PromptRefusedError, ServiceError, SetupError
from deployments.tables.reading import iter_rows
from deployments.tables.rows import Row
from deployments.tables.writing import check_output_path, check_xlsx_limits, stream_rows

_RESULT_COLUMNS = (
    "decision",
    "served_by",
    "reason",
    "margin",
    "threshold",
    "alpha",
    "quantized_decision",
    "certificate_id",
    "error",
)


class _InputShape(NamedTuple):
    row_count: int
    columns: list[str]


class _KeyedRow(NamedTuple):
    row: Row
    key: bytes
    item: Item | None  # None if the row has no valid prompt
    result: Result | None  # from the journal, or the error of a row with no valid prompt


def run_verify(options: Namespace) -> None:
    client = Client(options.url)
    task = client.fetch_task_status(options.task, options.model)
    shape = _validate_input(options.prompts, task["fields"], options.out)
    journal_path = options.out.with_name(f"{options.out.name}.journal")
    if journal_path.exists():
        print(f"Resuming from {journal_path}. To start again, delete it.", file=sys.stderr)
    task_identity = [task[key] for key in ("model", "task", "fields", "labels", "definition", "reference_id")]
    try:
        with closing(Journal(journal_path, task_identity)) as journal:
            job = _VerifyJob(options, task, journal)
            job.import_previous_release_journal()
            job.send_pending_rows(client, shape.row_count)
            counts = job.write_output(shape.columns)
            counters = journal.get_counters()
    except ServiceError as error:
        raise ServiceError(f"{error} (the results so far are in {journal_path}; run again to resume)") from None
    except sqlite3.Error as error:
        hint = "; is another `appellate verify` writing this --out?" if "locked" in str(error) else ""
        raise SetupError(f"cannot use the journal {journal_path}: {error}{hint}") from None
    print(f"Wrote {options.out}: {counts.describe_decisions()}.")
    print(describe_reference_calls(counters))
    if counts.error_count:
        raise SetupError(
            f"{counts.describe_errors()}; see the output's error column. {journal_path} is kept, so that a run "
            "after you correct these rows does not pay for the others again"
        )
    journal_path.unlink()


def _validate_input(input_path: Path, fields: list[str], output_path: Path) -> _InputShape:
    """Return the input's row count and columns. Raise any error that concerns the whole file, before any paid call."""
    check_output_path(output_path)
    if output_path.exists() and output_path.samefile(input_path):
        raise SetupError("--out must not be the file of prompts")
    is_xlsx_output = output_path.suffix.lower() == ".xlsx"
    columns: dict[str, None] = {}
    row_count = 0
    for row in iter_rows(input_path, list_required_columns(fields)):
        row_count += 1
        columns.update(dict.fromkeys(row.cells))
        if is_xlsx_output:
            check_xlsx_limits(row, row_count)
    if all(isinstance(prompt, SetupError) for _, prompt in iter_prompts(input_path, fields)):
        _, first_error = next(iter_prompts(input_path, fields))
        raise SetupError(f"{first_error}; no row of the file is usable")
    return _InputShape(row_count, list(columns))


class _VerifyJob:
    def __init__(self, options: Namespace, task: dict[str, Any], journal: Journal) -> None:
        self._input_path: Path = options.prompts
        self._output_path: Path = options.out
        self._task = task
        self._journal = journal
        self._settings = {"model": task["model"], "task": options.task, "alpha": options.alpha}

    def import_previous_release_journal(self) -> None:
        """Move the results of release 0.1.0's `OUT.partial` file, if it matches this run, into the journal."""

        def iter_keyed_items() -> Iterator[tuple[bytes, Item]]:
            for row, key, item, _ in self._iter_keyed_rows():
                if item and not row.equals_header:  # release 0.1.0 skipped such rows
                    yield key, item

        path = self._output_path.with_name(f"{self._output_path.name}.partial")
        if not path.exists():
            return
        if import_partial_file(path, self._journal, self._settings, iter_keyed_items):
            print(f"Resuming from {path}.", file=sys.stderr)
        else:
            print(f"Ignoring {path}, which is from another input file, --task or --alpha.", file=sys.stderr)

    def send_pending_rows(self, client: Client, row_count: int) -> None:
        with tqdm(total=row_count, unit="row", mininterval=1, leave=False) as progress_bar:
            sender = BatchSender(client, self._settings, self._journal, progress_bar.update)
            sender.send_rows(self._iter_pending_rows(progress_bar.update))

    def write_output(self, input_columns: list[str]) -> RowCounts:
        counts = RowCounts()
        prefix = _choose_column_prefix(input_columns)
        output_names = {prefix + column: column for column in _RESULT_COLUMNS}

        def iter_output_rows() -> Iterator[dict[str, Any]]:
            for row, _, _, result in self._iter_keyed_rows():
                if result is None:
                    raise row.create_error("the file changed during the run; run again to resume")
                counts.add_result(row.line, result)
                yield row.cells | {name: result.get(column) for name, column in output_names.items()}

        stream_rows(self._output_path, [*input_columns, *output_names], iter_output_rows())
        return counts

    def _iter_keyed_rows(self) -> Iterator[_KeyedRow]:
        """Yield each input row with its journal key, its request item and its stored result, if any."""
        self._journal.reset_occurrences()
        for row, prompt in iter_prompts(self._input_path, self._task["fields"]):
            if isinstance(prompt, SetupError):
                yield _KeyedRow(row, b"", None, {"error": str(prompt).removeprefix(f"{row.path}, ")})
                continue
            item = prompt.model_dump(exclude_none=True)
            key = self._journal.assign_key(item)
            yield _KeyedRow(row, key, item, self._journal.get_result(key))

    def _iter_pending_rows(self, report_progress: Callable[[int], Any]) -> Iterator[PendingRow]:
        for _, key, item, result in self._iter_keyed_rows():
            if item is None or (result and self._is_reusable(result)):
                report_progress(1)
            else:
                yield PendingRow(key, item, has_failed_before=result is not None and "error" in result)

    def _is_reusable(self, result: Result) -> bool:
        """Return whether a stored `result` is reusable: a valid decision, or a permanent error that was billed."""
        if "error" not in result:
            return self._is_valid_decision(result)
        # An error that cost no call is free to request again, and the service's limits may have been raised since.
        code = result.get("code")
        is_paid = code in (NoLabelError.code, PromptRefusedError.code) or result.get("reference_calls", 0) > 0
        return is_paid and code in FINAL_ERROR_CODES

    def _is_valid_decision(self, result: Result) -> bool:
        """Return True for the reference model's decision, or a stand-in's whose certificate and alpha still apply."""
        if result["escalate"]:
            return True
        # An audit outage stops new stand-in decisions, but does not invalidate those that were audited normally.
        return (
            self._task["status"] in ("in_force", "audit_unavailable")
            and result["certificate_id"] == self._task["certificate_id"]
            and result["requested_alpha"] == self._settings["alpha"]
        )


def _choose_column_prefix(input_columns: list[str]) -> str:
    """Return a prefix under which no result column collides with an input column."""
    existing_names = {column.casefold() for column in input_columns}
    prefix = ""
    while any(prefix + column in existing_names for column in _RESULT_COLUMNS):
        prefix += "appellate_"
    return prefix

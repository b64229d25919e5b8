"""Calibrates one stand-in that is already trained: records its outputs and the reference's, and certifies them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from deployments.cascade.calibration.calibrate import Record, calibrate
from deployments.cascade.calibration.pipeline import remarks
from deployments.cascade.calibration.pipeline.collector import PredictionCollector
from deployments.cascade.calibration.pipeline.duplicates import find_duplicate_clusters
from deployments.cascade.calibration.pipeline.inputs import CalibrationOptions, InputRow, Measurer, TaskContext
from deployments.cascade.calibration.pipeline.reference import ReferenceAnswers
from deployments.cascade.calibration.pipeline.sampling import find_duplicate_rows
from deployments.cascade.calibration.result import CalibrationResult
from deployments.cascade.calibration.run import Run
from deployments.common.errors import SetupError
from deployments.schemas.verification.fingerprint import hash_json
from deployments.schemas.verification.messages import LabelPrediction
from deployments.schemas.verification.task import YES_NO

NO_DECISION = ""  # the `reference_decision` of a row that the reference did not label; it differs from every label
_MIN_FIRST_ROW_COUNT = 300  # a wrong template fails on these rows, before the others are paid for


class RowOutputs(NamedTuple):
    row: InputRow
    stand_in: LabelPrediction  # empty for a duplicate
    reference: LabelPrediction  # empty unless the stand-in has a decision
    duplicate_of: int | None  # a line


@dataclass(frozen=True)
class Recording:
    outputs: list[RowOutputs]  # in the order of the input rows
    run: Run
    alphas: tuple[float, ...]  # the requested levels that can be certified
    remarks: list[str]


class RecordSet(NamedTuple):
    records: list[Record]
    labels: list[str] | None = None
    run: Run | None = None  # that produced the records, if it is known
    excluded_count: int = 0
    duplicate_lines: Sequence[int] = ()  # already removed from `records`
    texts: Sequence[str] = ()  # of each record, if they are known


def record_outputs(
    context: TaskContext, rows: list[InputRow], measurer: Measurer, options: CalibrationOptions, cache_path: Path
) -> Recording:
    """Run the quantized model on each distinct row, and the reference on those that the quantized model answers."""
    stand_in = PredictionCollector(measurer, "stand_in", context.fingerprint, cache_path, options.retry_delays_s)
    reference_collector = PredictionCollector(
        measurer, "reference", context.fingerprint, cache_path, options.retry_delays_s
    )
    reference = ReferenceAnswers(reference_collector)
    duplicates = find_duplicate_rows(rows)
    # The order of the hashes is random, so the first rows of a sorted file are not all of one kind.
    distinct_rows = sorted((row for row in rows if row.line not in duplicates), key=lambda row: row.prompt_hash)
    reference.validate_stored_answers(distinct_rows)
    alphas = reference.select_alphas(options.alphas, distinct_rows)

    def measure_rows(batch: list[InputRow]) -> list[InputRow]:
        """Run both models on `batch`. Return the rows for which the quantized model has a decision."""
        stand_in.fill_cache(batch)
        stand_in.check_any_decision(batch)
        row_predictions = [row for row in batch if stand_in.get_prediction(row).decision]
        reference.collect_answers(row_predictions)
        reference_collector.check_any_decision(row_predictions)
        return row_predictions

    first_rows = measure_rows(distinct_rows[: max(_MIN_FIRST_ROW_COUNT, len(distinct_rows) // 5)])
    if context.labels:
        reference.check_label_variety(first_rows)
    row_predictions = measure_rows(distinct_rows)

    outputs = []
    for row in rows:
        prediction = LabelPrediction() if row.line in duplicates else stand_in.get_prediction(row)
        reference_prediction = reference.get_prediction(row) if prediction.decision else LabelPrediction()
        outputs.append(RowOutputs(row, prediction, reference_prediction, duplicates.get(row.line)))
    run = context.create_run(rows, options.group_column, reference_collector.get_snapshot())
    run.seconds_per_row["stand_in"] = stand_in.cache.get_seconds_per_row()
    run.seconds_per_row["reference"] = reference_collector.cache.get_seconds_per_row()
    return Recording(outputs, run, alphas, [*_describe_errors(outputs), *reference.list_remarks(row_predictions)])


def certify_records(record_set: RecordSet, options: CalibrationOptions, task: str | None = None) -> CalibrationResult:
    """Remove duplicate records and certify the rest. Raise SetupError for another task's or one-label records."""
    run = record_set.run
    if run and task not in (None, run.task):
        raise SetupError(f"these records are of the task {run.task}")
    records, duplicate_lines = _remove_duplicate_records(record_set)
    decisions = [record.reference_decision for record in records if record.reference_decision != NO_DECISION]
    if record_set.labels and len(set(decisions)) == 1:
        raise SetupError(f"the reference answered only {decisions[0]} in {len(decisions):,} rows; check the labels")
    result = calibrate(
        records,
        options.alphas,
        excluded=record_set.excluded_count,
        group_column=options.group_column or (run.group_column if run else None),
        task=task,
        run=run,
        labels=record_set.labels,
        per_label=options.per_label,
        miss_rate_options=options.miss_rate_options,
    )
    result.remarks = [
        *result.remarks,
        *remarks.describe_unused_labels(record_set.labels or list(YES_NO), decisions),
        *remarks.describe_duplicates([*record_set.duplicate_lines, *duplicate_lines]),
    ]
    return result


def _describe_errors(outputs: list[RowOutputs]) -> list[str]:
    stand_in_errors = {output.row.line: output.stand_in.error.code for output in outputs if output.stand_in.error}
    reference_errors = {output.row.line: output.reference.error.code for output in outputs if output.reference.error}
    return [*remarks.describe_reference_errors(reference_errors), *remarks.describe_excluded_rows(stand_in_errors)]


def _remove_duplicate_records(record_set: RecordSet) -> tuple[list[Record], list[int]]:
    """Return the distinct records, and the lines of the duplicates. Compare by text, or else by prompt hash."""
    records = record_set.records
    cluster_ids: Sequence[int | str]
    if record_set.texts:
        cluster_ids = find_duplicate_clusters([[text] for text in record_set.texts])
    else:
        cluster_ids = [record.prompt_hash or index for index, record in enumerate(records)]

    def get_priority(index: int) -> str:
        """Return a hash as the sort key, since the order of a file may depend on the outputs."""
        record = records[index]
        return hash_json([record.prompt_hash, record.group, record.line])

    representatives = {cluster_ids[index]: index for index in sorted(range(len(records)), key=get_priority)}
    kept_indices = set(representatives.values())
    duplicate_lines = [record.line for index, record in enumerate(records) if index not in kept_indices]
    return [records[index] for index in sorted(kept_indices)], duplicate_lines

"""Collects one model's predictions: retries transient failures, counts calls, and detects a change of model."""

import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from deployments.cascade.calibration.pipeline.cache import PredictionCache
from deployments.cascade.calibration.pipeline.inputs import InputRow, Measurer, PromptResult
from deployments.common.errors import (
    PERMANENT_ITEM_ERROR_CODES,
    BillingError,
    NoLabelError,
    PromptRefusedError,
    RequestTooLargeError,
    ServiceError,
    SetupError,
)
from deployments.schemas.verification.fingerprint import Fingerprint
from deployments.schemas.verification.messages import LabelPrediction, Role
from deployments.schemas.verification.snapshots import find_new_snapshots, merge_snapshots

Results = dict[str, PromptResult]  # by prompt hash

_FINAL_ERROR_CODES = PERMANENT_ITEM_ERROR_CODES | {RequestTooLargeError.code}
_MIN_UNLABELLED_COUNT = 8  # this many replies with no label, if they are the majority, mean that the task is wrong
# If this few rows still fail after every retry, while others succeed, they are reported and the calibration continues.
_MAX_FAILED_COUNT = 5
_MAX_FAILED_SHARE = 0.02
_SNAPSHOT_WARM_UP = 100  # replies in which an endpoint that alternates between snapshots may show a new one


class CollectionError(SetupError):
    """A model cannot answer the rows."""


class CollectionInterruptedError(CollectionError):
    """The cause may be temporary. The results so far are in the cache, so a rerun resumes."""


class PredictionCollector:
    def __init__(
        self,
        measurer: Measurer,
        role: Role,
        fingerprint: Fingerprint,
        cache_path: Path,
        retry_delays_s: tuple[float, ...],
    ) -> None:
        self.cache = PredictionCache(cache_path, role, getattr(fingerprint, role))
        self.call_count = 0  # as the model counts them: retries and failed calls included
        self.result_count = 0
        self.measured_hashes: set[str] = set()
        self._measurer = measurer
        self._role = role
        self._model_name = role.replace("_", "-")
        self._retry_delays_s = retry_delays_s
        self._snapshots = _SnapshotHistory(fingerprint.reference.snapshot)
        reference = fingerprint.reference.model_copy(update={"snapshot": None})  # `_snapshots` compares this field
        self._fingerprint = fingerprint.model_copy(update={"reference": reference})
        self._decision_count = 0
        self._unlabelled_count = 0

    def get_snapshot(self) -> str | None:
        """Return the provider's model versions in this run's replies, comma-separated, or None if there are none."""
        return self._snapshots.get_snapshot()

    def get_prediction(self, row: InputRow) -> LabelPrediction:
        return self.cache.get_prediction(row.prompt_hash)

    def fill_cache(self, rows: Iterable[InputRow]) -> None:
        """Measure the rows that have no cache entry."""
        self.measure_rows([row for row in rows if row.prompt_hash not in self.cache], self.cache.add_results)

    def measure_rows(self, rows: list[InputRow], store_results: Callable[[Results], None]) -> None:
        """Run the model on every row, cached or not, and pass each batch's final results to `store_results`.

        If retries are exhausted, a few remaining rows are stored as errors; more raise CollectionInterruptedError.
        """
        pending = rows
        retry_delays_s = iter(self._retry_delays_s)
        while pending:
            remaining, error = self._measure_until_failure(pending, store_results)
            if len(remaining) < len(pending):
                retry_delays_s = iter(self._retry_delays_s)
            elif (delay_s := next(retry_delays_s, None)) is not None:
                time.sleep(delay_s)
            elif self._decision_count and len(remaining) <= max(_MAX_FAILED_COUNT, _MAX_FAILED_SHARE * len(rows)):
                store_results({row.prompt_hash: PromptResult(LabelPrediction(error=error)) for row in remaining})
                return
            else:
                raise CollectionInterruptedError(str(error))
            pending = remaining

    def check_any_decision(self, rows: list[InputRow]) -> None:
        """Raise CollectionError unless at least one of `rows` has a cached decision."""
        if not any(self.get_prediction(row).decision for row in rows):
            raise CollectionError(f"the {self._model_name} could answer no row: {self.get_prediction(rows[0]).error}")

    def _measure_until_failure(
        self, rows: list[InputRow], store_results: Callable[[Results], None]
    ) -> tuple[list[InputRow], ServiceError | None]:
        """Measure `rows` until a batch has no final result. Return the unsent and failed rows, and the last error."""
        unsent_rows = iter(rows)
        failed_rows: list[InputRow] = []
        last_error = None
        try:
            for results in self._measurer.measure_prompts([row.prompt for row in rows], self._role):
                self.call_count += sum(result.prediction.call_count for result in results)
                batch = list(zip(islice(unsent_rows, len(results)), results, strict=True))
                final_batch = [(row, result) for row, result in batch if _is_final(result)]
                self._accept_batch(final_batch, store_results)
                for row, result in batch:
                    if not _is_final(result):
                        failed_rows.append(row)
                        last_error = result.prediction.error
                    if isinstance(last_error, BillingError):
                        raise last_error
                if not final_batch:
                    break
        except ServiceError as error:
            raise CollectionInterruptedError(str(error)) from None
        return [*unsent_rows, *failed_rows], last_error

    def _accept_batch(
        self, batch: list[tuple[InputRow, PromptResult]], store_results: Callable[[Results], None]
    ) -> None:
        """Count and store `batch`. Raise CollectionError if the model changed, or if most replies have no label."""
        decided = {row.prompt_hash: result for row, result in batch if result.prediction.decision}
        for result in decided.values():
            self._check_fingerprint(result.fingerprint)
        self._decision_count += len(decided)
        self.result_count += len(batch)
        self.measured_hashes.update(row.prompt_hash for row, _ in batch)
        store_results(decided)
        self._check_unlabelled_share(batch)  # first, so that the errors of a misconfigured model are not cached
        store_results({row.prompt_hash: result for row, result in batch if not result.prediction.decision})

    def _check_fingerprint(self, fingerprint: Fingerprint | None) -> None:
        """Raise CollectionError if `fingerprint` shows that a model changed during the calibration."""
        if fingerprint is None:
            return
        change = self._fingerprint.describe_change(fingerprint.stand_in, fingerprint.reference)
        snapshot = fingerprint.reference.snapshot
        if not change and snapshot and self._role == "reference":
            change = self._snapshots.record_snapshot(snapshot, is_warm=self._decision_count >= _SNAPSHOT_WARM_UP)
        if change:
            raise CollectionError(f"{change} during the calibration; run it again")

    def _check_unlabelled_share(self, batch: list[tuple[InputRow, PromptResult]]) -> None:
        """Count `batch`'s replies with no label. Raise CollectionError if they are most of the batch or of the run."""
        errors = {
            row.line: result.prediction.error
            for row, result in batch
            if isinstance(result.prediction.error, NoLabelError | PromptRefusedError)
        }
        self._unlabelled_count += len(errors)
        for unlabelled_count, row_count in [(self._unlabelled_count, self.result_count), (len(errors), len(batch))]:
            if errors and unlabelled_count >= _MIN_UNLABELLED_COUNT and 2 * unlabelled_count > row_count:
                raise CollectionError(
                    f"the {self._model_name} gave no label on {unlabelled_count} of {row_count} rows, such as line "
                    f"{min(errors)} ({errors[min(errors)]}); check the template and the labels"
                )


def _is_final(result: PromptResult) -> bool:
    """Return whether `result` is a decision, or an error that a retry cannot fix."""
    error = result.prediction.error
    return error is None or error.code in _FINAL_ERROR_CODES


class _SnapshotHistory:
    """The service reports the set of snapshots in an endpoint's recent replies, which may predate this calibration."""

    def __init__(self, initial_snapshot: str | None) -> None:
        self._initial = initial_snapshot
        self._first: str | None = None
        self._last: str | None = None
        self._union: str | None = None

    def get_snapshot(self) -> str | None:
        """Return the provider's current model versions, and those that first appeared during this calibration."""
        if not self._initial or not self._union:
            return self._union
        return merge_snapshots(self._last, *find_new_snapshots(self._initial, self._union))

    def record_snapshot(self, snapshot: str, is_warm: bool) -> str | None:
        """Record the provider's model versions in `snapshot` and return None, or return a message if the model changed.

        It changed if all the first versions were replaced, or if a new one appears once `is_warm`.
        """
        self._first = self._first or snapshot
        is_replaced = find_new_snapshots(self._first, snapshot) == snapshot.split(",")
        known_snapshots = merge_snapshots(self._initial, self._union)  # routers may lag behind one another
        if is_replaced or (is_warm and known_snapshots and find_new_snapshots(known_snapshots, snapshot)):
            return f"the reference's snapshot changed from {self._first} to {snapshot}"
        self._last = snapshot
        self._union = merge_snapshots(self._union, snapshot)
        return None

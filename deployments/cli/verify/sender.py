"""Sends rows to /v1/verify in concurrent batches, retries transient failures, and commits each response."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from deployments.cli.batching import MIN_BATCH_SIZE, adjust_batch_size, send_with_bisection
from deployments.cli.client import Client, ServiceUnreachableError
from deployments.cli.verify.journal import Item, Journal, Result
from deployments.common.errors import (
    PERMANENT_ITEM_ERROR_CODES,
    BillingError,
    OverloadedError,
    RequestTooLargeError,
    ServiceError,
    UnavailableError,
)

# The journal's counters.
ESCALATION_CALLS = "escalation_calls"
AUDIT_CALLS = "audit_calls"
FAILED_CALLS = "failed_calls"
UNREPORTED_REQUESTS = "unreported_requests"  # sent, with no response that counts their calls

FINAL_ERROR_CODES = PERMANENT_ITEM_ERROR_CODES | {RequestTooLargeError.code}
RETRY_DELAYS_S = (1, 2, 4, 8, 16, 30)
_WORKER_COUNT = 4
_MAX_CONSECUTIVE_FAILURES = 8  # rows that exhaust their retries, with no reference answer in between


class PendingRow(NamedTuple):
    key: bytes
    item: Item
    has_failed_before: bool  # in an earlier run


class BatchSender:
    def __init__(
        self, client: Client, settings: dict[str, Any], journal: Journal, report_progress: Callable[[int], Any]
    ) -> None:
        self._client = client
        self._settings = settings
        self._journal = journal
        self._report_progress = report_progress
        self._input_lock = threading.Lock()
        self._state_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._last_answer_time = 0.0  # of the reference
        self._consecutive_failure_count = 0

    def send_rows(self, rows: Iterator[PendingRow]) -> None:
        """Commit a result for each row. After an error or Ctrl-C, the requests in flight are still committed."""
        with ThreadPool(_WORKER_COUNT) as pool:  # its threads are daemons, so a second Ctrl-C exits at once
            workers = pool.map_async(self._run_worker, [rows] * _WORKER_COUNT, chunksize=1)
            try:
                workers.get()  # waits for every worker, even if one raises
            except KeyboardInterrupt:
                self._stop_event.set()
                print("\nWaiting for the requests in flight. Press Ctrl-C again to discard them.", file=sys.stderr)
                workers.wait()
                raise

    def _run_worker(self, rows: Iterator[PendingRow]) -> None:
        batch_size = MIN_BATCH_SIZE
        try:
            while not self._stop_event.is_set():
                with self._input_lock:
                    batch = list(islice(rows, batch_size))
                if not batch:
                    return
                start_time = time.monotonic()
                self._send_with_retries(batch)
                batch_size = adjust_batch_size(batch_size, time.monotonic() - start_time)
        except Exception:
            self._stop_event.set()
            raise

    def _send_with_retries(self, batch: list[PendingRow]) -> None:
        start_time = time.monotonic()
        failures = self._send_batch(batch)
        for delay_s in RETRY_DELAYS_S:
            if not failures or self._stop_event.wait(delay_s):
                return
            failures = self._send_batch([row for row, _ in failures])
        if failures:
            self._record_exhausted_retries(failures, start_time)

    def _send_batch(self, batch: list[PendingRow]) -> list[tuple[PendingRow, Result]]:
        """Commit the final results, and return the transient failures."""
        failure_lists = send_with_bisection(
            batch, self._send_request, lambda row, error: self._commit_error([row], error)
        )
        return list(chain.from_iterable(failure_lists))

    def _send_request(self, batch: list[PendingRow]) -> list[tuple[PendingRow, Result]]:
        """Send `batch` once, and return its transient failures. Raise if a retry cannot fix the request's error."""
        # Decremented on results or a rejection, so a crash or a 5xx leaves the request counted as unreported.
        self._journal.commit([], {UNREPORTED_REQUESTS: 1})
        body = {**self._settings, "items": [row.item for row in batch], "allow_partial": True, "wait_for_audits": True}
        try:
            results = self._client.send_request("/v1/verify", body)["results"]
        except ServiceError as error:
            is_server_error = error.status >= 500
            if not is_server_error:  # the request was rejected before any model ran
                self._journal.commit([], {UNREPORTED_REQUESTS: -1})
            is_transient = is_server_error or isinstance(error, OverloadedError)
            if isinstance(error, ServiceUnreachableError) or not is_transient:
                raise
            return self._commit_error(batch, error)
        return self._commit_results(batch, results, Counter({UNREPORTED_REQUESTS: -1}))

    def _commit_error(self, batch: list[PendingRow], error: ServiceError) -> list[tuple[PendingRow, Result]]:
        """Record `error` as every row's result if it is permanent. Otherwise return the rows as transient failures."""
        return self._commit_results(batch, [{"error": str(error), "code": error.code}] * len(batch), Counter())

    def _commit_results(
        self, batch: list[PendingRow], results: list[Result], increments: Counter[str]
    ) -> list[tuple[PendingRow, Result]]:
        """Write the final results and call counts to the journal, and return the transient failures.

        Raise BillingError if an item failed for lack of quota.
        """
        final_results = []
        failures = []
        for row, result in zip(batch, results, strict=True):
            increments[_get_call_counter(result)] += result.get("reference_calls", 0)
            if "error" in result and result["code"] not in FINAL_ERROR_CODES:
                failures.append((row, result))
            else:
                result.pop("note", None)  # the longest field, and not an output column
                final_results.append((row.key, result | {"requested_alpha": self._settings["alpha"]}))
        self._journal.commit(final_results, increments)
        with self._state_lock:
            self._report_progress(len(final_results))
            if any(result.get("escalate") for result in results):  # the reference model answered, so it is up
                self._last_answer_time = time.monotonic()
                self._consecutive_failure_count = 0
        for _, result in failures:
            if result["code"] == BillingError.code:
                raise BillingError(result["error"])
        return failures

    def _record_exhausted_retries(self, failures: list[tuple[PendingRow, Result]], start_time: float) -> None:
        """Make each failure its row's result for this run, and raise if the failures indicate an outage.

        A row that also failed in an earlier run is not counted, so rows that always fail cannot stop every run.
        """
        self._journal.commit([(row.key, result) for row, result in failures], {})
        with self._state_lock:
            self._report_progress(len(failures))
            if self._last_answer_time < start_time:
                self._consecutive_failure_count += sum(not row.has_failed_before for row, _ in failures)
            if self._consecutive_failure_count >= _MAX_CONSECUTIVE_FAILURES:
                _, result = failures[0]
                raise UnavailableError(
                    f"the service still fails after {len(RETRY_DELAYS_S)} retries: {result['error']}"
                )


def _get_call_counter(result: Result) -> str:
    """Return the name of the journal counter for `result`'s reference model calls."""
    if "error" in result:
        return FAILED_CALLS
    return ESCALATION_CALLS if result["escalate"] else AUDIT_CALLS

"""Sends a random share of decisions to the reference, off the request path, and reports the results to the ledger."""

import asyncio
import contextvars
import random
import time
import uuid
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tenacity import AsyncRetrying, retry_if_result, stop_before_delay, wait_fixed, wait_random_exponential

from deployments.cascade.audit.ledger import Ledger
from deployments.cascade.audit.queues import (
    BACKLOG_WAIT_S,
    DIFFERS,
    LEASE_S,
    LOST,
    SKIPPED,
    AuditResult,
    Draw,
    MissObservation,
)
from deployments.cascade.audit.snapshot import LedgerSnapshot
from deployments.cascade.audit.snapshot_cache import SnapshotCache
from deployments.cascade.reference.base import Reference
from deployments.common.context import current_request, start_request
from deployments.common.errors import PERMANENT_ITEM_ERROR_CODES, ServiceError
from deployments.config.models.verifier import AuditConfig
from deployments.schemas.deployment import Deployment
from deployments.schemas.verification.messages import Decision, LabelPrediction, Prompt

Result = TypeVar("Result")
_BACKLOG_POLL_S = 0.1
_MAX_RETRY_DELAY_S = 10


@dataclass(frozen=True)
class AuditRecord:
    """One sampled item of a request."""

    item_index: int
    prompt: Prompt
    draw: Draw
    stand_in_decision: Decision | None  # None if no stage cleared its threshold
    max_miss_rates: Mapping[Decision, float]
    is_escalated: bool  # if so, the request itself asks the reference, and the audit uses that answer
    log_entry: dict[str, Any] | None  # None if the decision log is off


class AuditBatch(NamedTuple):
    """The running audits of one task in one request."""

    is_open: asyncio.Future[bool]  # whether the ledger stored the tickets
    call_counts: asyncio.Task[dict[int, int]]  # by item index: the reference calls that the audit itself made


class Auditor:
    def __init__(
        self,
        verifier: str,
        config: AuditConfig,
        ledger: Deployment[Ledger],
        reference: Reference,
        snapshots: SnapshotCache,
    ) -> None:
        self._verifier = verifier
        self._config = config
        self._ledger = ledger
        self._reference = reference
        self._snapshots = snapshots
        self._random = random.SystemRandom()
        self._running: set[asyncio.Task[Any]] = set()
        self._open_tickets: set[int] = set()
        self._renewal_task: asyncio.Task[None] | None = None

    def should_sample(self) -> bool:
        """Return True with probability `audit.rate`."""
        return self._random.random() < self._config.rate

    def start_audits(
        self,
        task: str,
        records: list[AuditRecord],
        snapshot: LedgerSnapshot,
        escalations: asyncio.Future[dict[int, LabelPrediction]],
    ) -> AuditBatch:
        """Audit `records` in the background. The caller must resolve `escalations`, by item index, in every case."""
        is_open = asyncio.get_running_loop().create_future()
        request_id = current_request.get().request_id
        call_counts = _spawn_task(self._run_audits(task, records, snapshot, escalations, request_id, is_open))
        self._running.add(call_counts)
        call_counts.add_done_callback(self._running.discard)
        return AuditBatch(is_open, call_counts)

    async def drain(self) -> None:
        """Wait for all running audits."""
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _run_audits(
        self,
        task: str,
        records: list[AuditRecord],
        snapshot: LedgerSnapshot,
        escalations: asyncio.Future[dict[int, LabelPrediction]],
        request_id: str,
        is_open: asyncio.Future[bool],
    ) -> dict[int, int]:
        """Open a ledger ticket per record, resolve `is_open`, and audit. Return reference call counts by item index."""
        # A request context with the audit's own deadline. `background` lets its calls finish during a shutdown.
        start_request(self._config.timeout_s, request_id).background = True
        tickets: list[int] = []
        try:
            tickets = await self._open_audits(task, records, wait_for_backlog=task not in snapshot.audit_errors)
        finally:
            is_open.set_result(bool(tickets))
        if not tickets:
            return {}
        self._open_tickets.update(tickets)
        if self._renewal_task is None or self._renewal_task.done():
            self._renewal_task = _spawn_task(self._renew_leases())
        try:
            return await self._resolve_audits(dict(zip(tickets, records, strict=True)), snapshot, escalations)
        finally:
            self._open_tickets.difference_update(tickets)

    async def _open_audits(self, task: str, records: list[AuditRecord], wait_for_backlog: bool) -> list[int]:
        """Return a ticket for each record, or an empty list if the ledger is down or the backlog stays full.

        Waiting slows a bulk client to the rate of the audits, which costs far less than escalating its rows.
        """
        retrying = AsyncRetrying(
            retry=retry_if_result(lambda tickets: not tickets),
            wait=wait_fixed(_BACKLOG_POLL_S),
            stop=stop_before_delay(BACKLOG_WAIT_S if wait_for_backlog else 0),
            retry_error_callback=lambda _: [],
        )

        async def request_tickets() -> list[int]:
            return await self._ledger.remote_fail_fast.open_audits(self._verifier, task, [r.draw for r in records])

        try:
            return await retrying(request_tickets)
        except ServiceError:
            self._snapshots.invalidate()
            return []

    async def _resolve_audits(
        self,
        pending: dict[int, AuditRecord],
        snapshot: LedgerSnapshot,
        escalations: asyncio.Future[dict[int, LabelPrediction]],
    ) -> dict[int, int]:
        """Close and remove each ticket in `pending`. Return the reference model's call counts by item index.

        Transient failures are retried until the audit's deadline. A ticket still unanswered then is closed as LOST.
        """
        call_counts = {record.item_index: 0 for record in pending.values()}

        async def ask_reference(records: dict[int, AuditRecord]) -> dict[int, LabelPrediction]:
            if not records:
                return {}
            predictions = await self._reference.predict([record.prompt for record in records.values()], snapshot.tasks)
            for record, prediction in zip(records.values(), predictions, strict=True):
                call_counts[record.item_index] += prediction.call_count
            return dict(zip(records, predictions, strict=True))

        async def retry_pending() -> dict[int, AuditRecord]:
            await self._close_answered(pending, await ask_reference(pending), is_first_attempt=False)
            return pending

        served = {ticket: record for ticket, record in pending.items() if not record.is_escalated}
        escalated = {ticket: record for ticket, record in pending.items() if record.is_escalated}
        await self._close_answered(pending, await ask_reference(served), is_first_attempt=True)
        if escalated:
            by_index = await escalations
            predictions = {
                ticket: by_index.get(record.item_index, LabelPrediction()) for ticket, record in escalated.items()
            }
            await self._close_answered(pending, predictions, is_first_attempt=True)
        if pending:
            await AsyncRetrying(
                # Retry while the returned `pending` is non-empty.
                retry=retry_if_result(bool),
                wait=wait_random_exponential(min=0.1, max=_MAX_RETRY_DELAY_S),
                stop=stop_before_delay(current_request.get().deadline - time.monotonic()),
                retry_error_callback=lambda _: None,
            )(retry_pending)
        await self._report_results(dict.fromkeys(pending, AuditResult(LOST)), [])
        return call_counts

    async def _close_answered(
        self, pending: dict[int, AuditRecord], predictions: dict[int, LabelPrediction], is_first_attempt: bool
    ) -> None:
        """Remove from `pending`, and close in the ledger, each ticket whose prediction needs no retry."""
        results = {}
        log_entries = []
        for ticket, prediction in predictions.items():
            record = pending[ticket]
            result = evaluate_audit(record, prediction, is_first_attempt)
            if result is None:
                continue
            results[ticket] = result
            del pending[ticket]
            if record.log_entry and result.outcome != SKIPPED:
                entry_id = uuid.uuid4().hex
                log_entries.append(record.log_entry | {"reference_decision": prediction.decision, "entry_id": entry_id})
        await self._report_results(results, log_entries)

    async def _report_results(self, results: dict[int, AuditResult], log_entries: list[dict[str, Any]]) -> None:
        """Send `results` (by ticket) and `log_entries` to the audit ledger, ignoring a ServiceError.

        A DIFFERS or LOST outcome also invalidates this router's cached ledger state.
        """

        async def send_results(request_id: str) -> None:
            start_request(self._config.timeout_s, request_id).background = True  # the audit's deadline may have passed
            with suppress(ServiceError):
                if log_entries:
                    await self._ledger.remote.append_log_entries(log_entries)
            with suppress(ServiceError):  # the lease of a ticket that stays open expires
                await self._ledger.remote.close_audits(self._verifier, results)

        if not results:
            return
        await _spawn_task(send_results(current_request.get().request_id))
        if any(result.outcome in (DIFFERS, LOST) for result in results.values()):
            self._snapshots.invalidate()

    async def _renew_leases(self) -> None:
        """Renew the open audit tickets' leases periodically, until no ticket is open."""
        while self._open_tickets:
            await asyncio.sleep(LEASE_S / 5)
            start_request(LEASE_S).background = True
            with suppress(ServiceError):
                if self._open_tickets:
                    await self._ledger.remote.renew_audits(self._verifier, list(self._open_tickets))


def evaluate_audit(record: AuditRecord, prediction: LabelPrediction, is_first_attempt: bool) -> AuditResult | None:
    """Compare the reference's `prediction` with the stand-in's decision. Return None if the call should be retried.

    A prompt that the reference refuses counts as a disagreement, as it does in calibration. Escalated requests are not
    retried, so only first attempts count towards miss rates: retried ones would over-represent served requests.
    """
    label = prediction.decision
    is_refused = prediction.error is not None and prediction.error.code in PERMANENT_ITEM_ERROR_CODES
    if record.draw.bound is None:
        outcome = SKIPPED
    elif label is None and not is_refused:
        return None
    else:
        # An audit that agrees has the name of its disagreement bound as its outcome.
        outcome = record.draw.bound if label == record.stand_in_decision else DIFFERS
    if label is None or label not in record.max_miss_rates or not is_first_attempt:
        return AuditResult(outcome)
    observation = MissObservation(label, record.max_miss_rates[label], outcome == DIFFERS, len(record.max_miss_rates))
    return AuditResult(outcome, observation)


def _spawn_task(coroutine: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Run `coroutine` in an empty context, in which Serve does not cancel its calls when the client disconnects."""
    return asyncio.create_task(coroutine, context=contextvars.Context())

"""Caches the ledger's state in a router, so that a decision needs no call to the ledger."""

import asyncio
import contextvars
import math
import time
import uuid

from deployments.cascade.audit.ledger import Ledger
from deployments.cascade.audit.snapshot import MAX_SNAPSHOT_AGE_S, LedgerSnapshot, SnapshotCursor, SnapshotUpdate
from deployments.cascade.tasks import TaskRegistry
from deployments.common.context import start_request
from deployments.common.errors import ServiceError
from deployments.config.models.verifier import VerifierConfig
from deployments.schemas.deployment import Deployment
from deployments.schemas.verification.fingerprint import LoadedModel

_PREFETCH_AGE_S = MAX_SNAPSHOT_AGE_S / 4  # under load, the snapshot is refreshed before any request must wait
_READ_TIMEOUT_S = 60


class SnapshotCache:
    def __init__(self, verifier: str, config: VerifierConfig, ledger: Deployment[Ledger]) -> None:
        self.reader_id = uuid.uuid4().hex
        self._verifier = verifier
        self._config = config
        self._ledger = ledger
        certificates = {name: task.certificate for name, task in config.tasks.items() if task.certificate}
        self.latest = LedgerSnapshot(TaskRegistry(config, certificates), certificates)  # of any age
        self._cursor = SnapshotCursor()
        self._read_at = -math.inf  # when the read that gave `latest` began
        self._invalidated_at = -math.inf
        self._refresh_task: asyncio.Task[tuple[float, LedgerSnapshot]] | None = None

    def invalidate(self) -> None:
        """Make the next `get_snapshot` wait for a new read of the ledger."""
        self._invalidated_at = time.monotonic()

    async def get_snapshot(self, max_age_s: float = MAX_SNAPSHOT_AGE_S) -> LedgerSnapshot:
        """Return the audit ledger's state as of at most `max_age_s` ago. If the read fails, its `read_error` is set."""
        now = time.monotonic()
        min_read_at = max(now - max_age_s, self._invalidated_at)
        read_at = self._read_at
        snapshot = self.latest
        if now - read_at > _PREFETCH_AGE_S:
            self._start_refresh()
        while read_at < min_read_at and not snapshot.read_error:
            read_at, snapshot = await asyncio.shield(self._start_refresh())
        return snapshot

    async def wait_for_snapshot(self) -> LedgerSnapshot:
        """Return the ledger's current state. Wait for a restarting ledger, and raise if it cannot be read."""
        update = await self._ledger.remote.read_snapshot(self._verifier, SnapshotCursor(), self.reader_id)
        return self._apply_update(self.latest, update)

    async def register_reference(self, model: LoadedModel) -> None:
        """Store the reference endpoint's fingerprints in the audit ledger, and invalidate the cached ledger state."""
        await self._ledger.remote_fail_fast.register_model(self._verifier, "reference", model, self.reader_id)
        self.invalidate()

    def _start_refresh(self) -> asyncio.Task[tuple[float, LedgerSnapshot]]:
        """Return the running read of the audit ledger, starting one if there is none."""
        if self._refresh_task is None or self._refresh_task.done():
            # Requests share the read, so it runs in an empty context, where Serve does not cancel it on a disconnect.
            self._refresh_task = asyncio.create_task(self._read_ledger(), context=contextvars.Context())
        return self._refresh_task

    async def _read_ledger(self) -> tuple[float, LedgerSnapshot]:
        """Update `latest`, and return the read's start time and the state. On failure, the state has `read_error`."""
        started_at = time.monotonic()
        start_request(_READ_TIMEOUT_S)
        try:
            update = await self._ledger.remote_fail_fast.read_snapshot(self._verifier, self._cursor, self.reader_id)
        except ServiceError as error:
            self.invalidate()
            return started_at, LedgerSnapshot(self.latest.tasks, self.latest.certificates, read_error=str(error))
        self.latest = self._apply_update(self.latest, update)
        self._cursor = update.cursor
        self._read_at = started_at
        return started_at, self.latest

    def _apply_update(self, previous: LedgerSnapshot, update: SnapshotUpdate) -> LedgerSnapshot:
        """Return the ledger state `previous` with `update` applied. An incremental one mutates `previous.overruled`."""
        deployed = update.deployed or previous
        tasks = TaskRegistry(self._config, deployed.certificates) if update.deployed else previous.tasks
        overruled = {} if update.deployed else previous.overruled
        for calibration_hash, keyed_hash in update.overruled:
            overruled.setdefault(calibration_hash, set()).add(keyed_hash)
        return LedgerSnapshot(
            tasks=tasks,
            certificates=deployed.certificates,
            models=deployed.models,
            alarms=update.alarms,
            reused_row_shares=update.reused_row_shares,
            audit_errors=update.audit_errors,
            overruled=overruled,
            prompt_key=update.prompt_key,
        )

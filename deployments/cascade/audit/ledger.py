"""The durable state of a cluster's verifiers: certificates in force, open audits, and monitors."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from deployments.cascade.audit.certificates import activate_certificate, read_certificate, save_certificate
from deployments.cascade.audit.decision_log import DecisionLog
from deployments.cascade.audit.monitors import MonitorKey, read_monitors
from deployments.cascade.audit.queues import LEASE_S, AuditQueues, AuditResult, Draw
from deployments.cascade.audit.snapshot import MAX_SNAPSHOT_AGE_S, SnapshotCursor, SnapshotUpdate, compute_keyed_hash
from deployments.cascade.audit.snapshot_builder import SnapshotBuilder
from deployments.cascade.audit.store import Store
from deployments.cascade.stats.monitor import Monitor
from deployments.common.errors import StaleReplicaError, UnavailableError
from deployments.config.models.verifier import VerifierConfig
from deployments.schemas.verification.certificate import Certificate
from deployments.schemas.verification.fingerprint import LoadedModel
from deployments.schemas.verification.messages import Role

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _run_on_io_thread(
    method: Callable[Concatenate["Ledger", Arguments], Result],
) -> Callable[Concatenate["Ledger", Arguments], Awaitable[Result]]:
    """Make a blocking method async. One thread runs all such methods in order, off the event loop."""

    def submit_call(ledger: "Ledger", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Awaitable[Result]:
        return asyncio.wrap_future(ledger.io_thread.submit(method, ledger, *args, **kwargs))

    return submit_call


class Ledger:
    """A cluster's only writer of audit state. It has its own deployment, which every router calls."""

    def __init__(self, state_directory: Path, verifiers: dict[str, VerifierConfig]) -> None:
        self.io_thread = ThreadPoolExecutor(1)
        self._verifiers = verifiers
        self._store = Store(state_directory)
        self._decision_log = DecisionLog(state_directory)
        self._builders = {name: SnapshotBuilder(name, config) for name, config in verifiers.items()}
        self._started_at = time.time()
        self._last_reads: dict[str, float] = {}  # by reader id: when it was last sent a snapshot
        self._has_saved_configured = False
        self._last_transaction_failed = False

    @_run_on_io_thread
    def ping(self) -> str:
        """Return the device name. It runs on the I/O thread, so a hung disk makes the replica unresponsive."""
        return "cpu"

    @_run_on_io_thread
    def find_write_error(self) -> str | None:
        """Write to the store, and to the decision log if one is enabled. Return the error message if that fails."""
        try:
            self._write_heartbeat()
            if any(verifier.decision_log for verifier in self._verifiers.values()):
                self._decision_log.append_entries([])
        except UnavailableError as error:
            return str(error)
        return None

    @_run_on_io_thread
    def read_snapshot(self, verifier: str, cursor: SnapshotCursor, reader_id: str) -> SnapshotUpdate:
        """Update the drift monitors, and return the verifier's state without the parts that `cursor` covers."""
        if self._last_transaction_failed:  # reads succeed on a full disk, where no audit could be stored
            self._write_heartbeat()
        with self._open_transaction() as connection:
            queues = self._get_queues(connection, verifier)
            queues.update_monitors(self._may_expire_leases())
            alarms = self._store.sync_alarms(connection)
            prompt_key = self._decision_log.prompt_key
            update = self._builders[verifier].build_update(connection, cursor, alarms, queues.find_errors(), prompt_key)
        self._last_reads[reader_id] = time.monotonic()
        return update

    async def register_model(self, verifier: str, role: Role, model: LoadedModel, reader_id: str | None = None) -> None:
        """Record the running stand-in or reference model. If it changed, wait until other routers' caches expire."""
        if await self._save_model(verifier, role, model):
            await self._wait_for_readers(reader_id)

    async def install_certificate(
        self, verifier: str, task: str, certificate: Certificate, weights: bytes | None = None, reader_id: str = ""
    ) -> None:
        """Store and activate `certificate`, then wait until the cache of every router but `reader_id` expires."""
        await self._save_active_certificate(verifier, task, certificate, weights)
        await self._wait_for_readers(reader_id)

    @_run_on_io_thread
    def get_monitors(self) -> dict[MonitorKey, Monitor]:
        with self._open_transaction() as connection:
            return read_monitors(connection)

    @_run_on_io_thread
    def get_weights(self, sha256: str) -> bytes:
        """Return the safetensors file of a certificate's learned stages, or empty bytes if the store lacks it."""
        with self._open_transaction() as connection:
            row = connection.execute("SELECT content FROM weights WHERE sha256 = ?", [sha256]).fetchone()
            return row[0] if row else b""

    @_run_on_io_thread
    def get_certificate(self, certificate_id: str) -> Certificate | None:
        """Return any certificate that is or was in force."""
        with self._open_transaction() as connection:
            return read_certificate(connection, certificate_id)

    @_run_on_io_thread
    def open_audits(self, verifier: str, task: str, draws: list[Draw]) -> list[int]:
        """Store and return a ticket id for each sampled request. Return an empty list if the task's backlog is full."""
        with self._open_transaction() as connection:
            key = self._decision_log.prompt_key
            keyed_draws = [draw._replace(prompt_hash=compute_keyed_hash(key, draw.prompt_hash)) for draw in draws]
            return self._get_queues(connection, verifier).open_tickets(task, keyed_draws)

    @_run_on_io_thread
    def renew_audits(self, verifier: str, tickets: list[int]) -> None:
        """Extend the leases of open tickets, which shows that their router is still running."""
        with self._open_transaction() as connection:
            self._get_queues(connection, verifier).renew_leases(tickets)

    @_run_on_io_thread
    def close_audits(self, verifier: str, results: dict[int, AuditResult]) -> None:
        """Store each ticket's result, and update the monitors."""
        with self._open_transaction() as connection:
            queues = self._get_queues(connection, verifier)
            queues.close_tickets(results)
            queues.update_monitors(self._may_expire_leases())
            self._store.sync_alarms(connection)

    @_run_on_io_thread
    def append_log_entries(self, entries: list[dict[str, Any]]) -> None:
        self._decision_log.append_entries(entries)

    @_run_on_io_thread
    def _save_model(self, verifier: str, role: Role, model: LoadedModel) -> bool:
        """Store `model`'s fingerprints. Return whether they replace different ones."""
        # Called only to raise StaleReplicaError for an unknown verifier.
        self._get_config(verifier)
        with self._open_transaction() as connection:
            return self._builders[verifier].save_model(connection, role, model)

    @_run_on_io_thread
    def _save_active_certificate(
        self, verifier: str, task: str, certificate: Certificate, weights: bytes | None
    ) -> None:
        config = self._get_config(verifier)
        if task not in config.tasks and not certificate.definition:
            raise StaleReplicaError(f"the ledger does not have the task {task} yet")
        with self._open_transaction() as connection:
            save_certificate(connection, certificate, weights)
            activate_certificate(connection, verifier, config, task, certificate.id)

    async def _wait_for_readers(self, excluded_reader_id: str | None) -> None:
        """Sleep until the ledger state cached by every router but `excluded_reader_id` has expired."""
        read_times = [read_at for reader, read_at in self._last_reads.copy().items() if reader != excluded_reader_id]
        if read_times:
            await asyncio.sleep(max(read_times) + MAX_SNAPSHOT_AGE_S - time.monotonic())

    def _may_expire_leases(self) -> bool:
        """Return whether the ledger has run for over LEASE_S. While it was down, no router could renew a lease."""
        return time.time() - self._started_at > LEASE_S

    def _get_queues(self, connection: sqlite3.Connection, verifier: str) -> AuditQueues:
        """Return an accessor, on `connection`, for the stored per-task audit queues of the verifier of that name."""
        return AuditQueues(connection, verifier, self._get_config(verifier).audit)

    def _get_config(self, verifier: str) -> VerifierConfig:
        if verifier not in self._verifiers:
            raise StaleReplicaError(f"the ledger does not have the verifier {verifier} yet")
        return self._verifiers[verifier]

    def _write_heartbeat(self) -> None:
        """Write one row to test that the store is writable. Raise UnavailableError if it is not."""
        with self._open_transaction() as connection:
            connection.execute("REPLACE INTO heartbeat VALUES (1, ?)", [time.time()])
        self._last_transaction_failed = False

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection in a transaction. On first use and after a failure, save the configured certificates."""
        try:
            with self._store.open_transaction() as connection:
                if not self._has_saved_configured:
                    self._save_configured_certificates(connection)
                yield connection
        except UnavailableError:
            self._last_transaction_failed = True
            self._has_saved_configured = False  # the store may be restored from an older backup
            raise
        self._has_saved_configured = True

    def _save_configured_certificates(self, connection: sqlite3.Connection) -> None:
        for config in self._verifiers.values():
            for task in config.tasks.values():
                if task.certificate:
                    save_certificate(connection, task.certificate, task.weights)

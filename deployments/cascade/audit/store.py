"""The audit store's files: their schema, and detection of a damaged or lost store."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from deployments.common.errors import UnavailableError

STORE_VERSION = 1
# Format 1 gains tables and indexes but never alters a table, so two releases can share a store during an upgrade.
# `in_force` and `loaded_models` are read only: a cluster of release 0.1 may be serving from them.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS certificates (id TEXT PRIMARY KEY, content TEXT NOT NULL, first_seen REAL NOT NULL);
CREATE TABLE IF NOT EXISTS in_force (
    verifier TEXT, task TEXT, id TEXT, configured_id TEXT, PRIMARY KEY (verifier, task)
);
CREATE TABLE IF NOT EXISTS monitors (
    evidence TEXT, alpha REAL, class TEXT, alarmed INTEGER NOT NULL, state TEXT NOT NULL,
    PRIMARY KEY (evidence, alpha, class)
);
CREATE TABLE IF NOT EXISTS audits (
    ticket INTEGER PRIMARY KEY AUTOINCREMENT, verifier TEXT, evidence TEXT, alpha REAL, class TEXT,
    opened REAL, outcome TEXT, counted INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS uncounted ON audits (verifier, counted);
CREATE TABLE IF NOT EXISTS draws (
    ticket INTEGER PRIMARY KEY REFERENCES audits ON DELETE CASCADE, draw_id TEXT UNIQUE, prompt TEXT
);
CREATE TABLE IF NOT EXISTS overruled (evidence TEXT, prompt TEXT, PRIMARY KEY (prompt, evidence));
CREATE TABLE IF NOT EXISTS loaded_models (verifier TEXT, role TEXT, content TEXT, PRIMARY KEY (verifier, role));
CREATE TABLE IF NOT EXISTS weights (sha256 TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS heartbeat (id INTEGER PRIMARY KEY, time REAL);
CREATE TABLE IF NOT EXISTS loaded_certificates (
    verifier TEXT, task TEXT, configured_id TEXT, id TEXT NOT NULL, loaded_at REAL NOT NULL,
    PRIMARY KEY (verifier, task, configured_id)
);
CREATE TABLE IF NOT EXISTS registered_models (
    verifier TEXT, role TEXT, source TEXT, content TEXT NOT NULL, PRIMARY KEY (verifier, role, source)
);
CREATE INDEX IF NOT EXISTS audits_by_time ON audits (opened);
CREATE INDEX IF NOT EXISTS uncounted_queues ON audits (verifier) WHERE counted = 0;
CREATE INDEX IF NOT EXISTS lost_audits ON audits (verifier, opened) WHERE outcome = 'lost';
CREATE INDEX IF NOT EXISTS alarmed_monitors ON monitors (evidence, class) WHERE alarmed;
CREATE TABLE IF NOT EXISTS audit_details (
    ticket INTEGER PRIMARY KEY REFERENCES audits ON DELETE CASCADE, lease_expiry REAL NOT NULL, miss_observation TEXT
);
PRAGMA user_version = {STORE_VERSION};
COMMIT;
"""
_NEWEST_TABLE = "audit_details"


class StoreFormatError(Exception):
    """The store's files exist, but their content cannot be used."""


class Store:
    """`audit.sqlite3` holds the state. `alarms.jsonl` marks that a store has existed, and duplicates its alarms.

    An emptied store is therefore detected after a restart, and restoring a backup does not clear a later alarm.
    """

    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory
        self._alarms_path = state_directory / "alarms.jsonl"
        self._was_opened = False

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection in a write transaction. Raise UnavailableError if the store cannot be used.

        The connection is new each time, so that a damaged, replaced or restored file is seen immediately.
        """
        try:
            self._state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._state_directory / "audit.sqlite3", isolation_level=None)) as connection:
                self._ensure_schema(connection)
                connection.execute("BEGIN IMMEDIATE")
                yield connection
                connection.execute("COMMIT")
        except (sqlite3.ProgrammingError, sqlite3.InterfaceError):
            raise  # a bug in the calling code, and not a fault of the store
        except (sqlite3.Error, OSError, StoreFormatError) as error:
            raise UnavailableError(f"the audit store cannot be used: {str(error).splitlines()[0]}") from None

    def sync_alarms(self, connection: sqlite3.Connection) -> set[tuple[str, str]]:
        """Append new alarms to `alarms.jsonl`. Return each alarmed (calibration hash, monitor name) in either file."""
        stored_alarms = set(connection.execute("SELECT evidence, class FROM monitors WHERE alarmed"))
        with detect_damage("alarms.jsonl"):
            complete_lines = [line for line in self._alarms_path.read_text().splitlines() if line.endswith("]")]
            logged_alarms = {(calibration_hash, name) for calibration_hash, name in map(json.loads, complete_lines)}
        new_alarms = stored_alarms - logged_alarms
        if new_alarms:
            with self._alarms_path.open("a") as file:
                file.writelines(f"\n{json.dumps(alarm)}" for alarm in new_alarms)
                file.flush()
                os.fsync(file.fileno())
        return stored_alarms | logged_alarms

    def _ensure_schema(self, connection: sqlite3.Connection) -> None:
        """Create missing tables and `alarms.jsonl`. Raise StoreFormatError if the store is too new or was emptied."""
        [version] = connection.execute("PRAGMA user_version").fetchone()
        if version > STORE_VERSION:
            raise StoreFormatError(f"its format {version} is from a later release")
        if version == 0 and (self._was_opened or self._alarms_path.exists()):
            raise StoreFormatError(
                "audit.sqlite3 was emptied or removed; restore it from a backup, or remove alarms.jsonl too and "
                "restart, to begin with no audit history"
            )
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [_NEWEST_TABLE]).fetchone():
            connection.executescript(_SCHEMA)
        if not self._alarms_path.exists():
            self._alarms_path.touch()
        connection.execute("PRAGMA foreign_keys = ON")
        self._was_opened = True


@contextmanager
def detect_damage(description: str) -> Iterator[None]:
    """Turn a failure to parse stored content into a StoreFormatError that names the content."""
    try:
        yield
    except (ValueError, TypeError):
        raise StoreFormatError(f"{description} is damaged, or is from a later release") from None

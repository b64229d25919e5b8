"""The journal from which `appellate verify` resumes. It is a SQLite file that holds no prompt text."""

import hashlib
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import orjson

from deployments.schemas.verification.fingerprint import hash_json

Item = dict[str, Any]  # an element of a request's `items`
Result = dict[str, Any]  # an element of a response's `results`

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -32000;
PRAGMA temp.cache_size = -32000;
PRAGMA temp.journal_mode = OFF;
CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, result BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
CREATE TEMP TABLE occurrences (item_hash BLOB PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID;
"""


class Journal:
    """A result's key is its task, its prompt and which occurrence of that prompt it is.

    A result therefore survives edits to other rows of the input file. All methods are thread-safe.
    """

    def __init__(self, path: Path, task_identity: Any) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._task_hash = hash_json(task_identity).encode()
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
        self._connection.executescript(_SCHEMA)

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def reset_occurrences(self) -> None:
        """Reset the per-prompt occurrence counts of `assign_key`. Call it before each pass over the input file."""
        with self._lock:
            self._connection.execute("DELETE FROM occurrences")

    def assign_key(self, item: Item) -> bytes:
        """Return the key of the next occurrence of `item` in this pass."""
        item_hash = hashlib.sha256(self._task_hash + orjson.dumps(item, option=orjson.OPT_SORT_KEYS)).digest()[:16]
        with self._lock:
            self._connection.execute(
                "INSERT INTO occurrences VALUES (?, 1) ON CONFLICT (item_hash) DO UPDATE SET count = count + 1",
                [item_hash],
            )
            cursor = self._connection.execute("SELECT count FROM occurrences WHERE item_hash = ?", [item_hash])
            [count] = cursor.fetchone()
        return item_hash + str(count).encode()

    def get_result(self, key: bytes) -> Result | None:
        with self._lock:
            record = self._connection.execute("SELECT result FROM results WHERE key = ?", [key]).fetchone()
        return orjson.loads(record[0]) if record else None

    def get_counters(self) -> Counter[str]:
        with self._lock:
            return Counter(dict(self._connection.execute("SELECT name, value FROM counters")))

    def commit(self, results: Iterable[tuple[bytes, Result]], increments: Mapping[str, int]) -> None:
        """Store `results` by key and add `increments` to the counters, in one transaction."""
        records = [(key, orjson.dumps(result)) for key, result in results]
        with self._lock, self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", records)
            self._connection.executemany(
                "INSERT INTO counters VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = value + excluded.value",
                increments.items(),
            )

"""An append-only record of why each decision was served. It holds no prompt text."""

import json
import os
import re
import secrets
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from deployments.cascade.audit.snapshot import compute_keyed_hash
from deployments.common.errors import UnavailableError

_MAX_RECENT_ENTRIES = 50_000  # far more than are logged between a call and its retry
_MAX_RECENT_BYTES = 600 * _MAX_RECENT_ENTRIES


def _open_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class DecisionLog:
    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory
        self._recent_ids: dict[str, None] = {}  # an ordered set, oldest first
        self._read_offset = 0  # the file offset up to which `_recent_ids` is complete

    @cached_property
    def prompt_key(self) -> bytes:
        """The HMAC key of stored prompt hashes: APPELLATE_LOG_KEY, or else `log.key`, which is created if missing."""
        configured_key = os.environ.get("APPELLATE_LOG_KEY")
        if configured_key:
            return configured_key.encode()
        path = self._state_directory / "log.key"
        if not (path.exists() and path.stat().st_size):
            with open(path, "w", opener=_open_owner_only) as file:
                file.write(secrets.token_hex(32))
                file.flush()
                os.fsync(file.fileno())
        return path.read_bytes().strip()

    def append_entries(self, entries: list[dict[str, Any]]) -> None:
        """Write and fsync `entries`. An entry whose `entry_id` was recently written is a retry, and is skipped."""
        try:
            self._write_entries(entries)
        except OSError as error:
            raise UnavailableError(f"the decision log cannot be written: {error.strerror}") from None

    def _write_entries(self, entries: list[dict[str, Any]]) -> None:
        """Append the entries with a new `entry_id`, adding `time` and replacing `prompt_hash` with its HMAC."""
        self._state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        with open(self._state_directory / "decisions.jsonl", "ab+", opener=_open_owner_only) as file:
            file_size = file.tell()
            self._read_recent_ids(file.fileno(), file_size)
            lines = []
            for entry in entries:
                if entry["entry_id"] not in self._recent_ids:
                    keyed_hash = compute_keyed_hash(self.prompt_key, entry["prompt_hash"])
                    lines.append(json.dumps({"time": now, **entry, "prompt_hash": keyed_hash}) + "\n")
            if lines and file_size and os.pread(file.fileno(), 1, file_size - 1) != b"\n":
                file.write(b"\n")  # a crash truncated the last line
            file.write("".join(lines).encode())
            file.flush()
            os.fsync(file.fileno())

    def _read_recent_ids(self, descriptor: int, file_size: int) -> None:
        """Add the log's latest entry ids to `_recent_ids`, including those that another process wrote."""
        start = self._read_offset if self._read_offset <= file_size else 0
        start = max(start, file_size - _MAX_RECENT_BYTES)
        entry_ids = re.findall(rb'"entry_id": "([\w-]+)"}\n', os.pread(descriptor, file_size - start, start))
        self._recent_ids.update(dict.fromkeys(entry_id.decode() for entry_id in entry_ids))
        self._read_offset = file_size
        if len(self._recent_ids) > 2 * _MAX_RECENT_ENTRIES:
            self._recent_ids = dict.fromkeys(list(self._recent_ids)[-_MAX_RECENT_ENTRIES:])

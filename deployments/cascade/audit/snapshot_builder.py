"""Reads one verifier's state from the store, and parses certificates and models only when they change."""

import sqlite3
from typing import get_args

from deployments.cascade.audit.alarms import EffectiveAlarms, resolve_alarms
from deployments.cascade.audit.certificates import find_active_certificates, iter_certificates, read_certificate
from deployments.cascade.audit.snapshot import Deployed, SnapshotCursor, SnapshotUpdate
from deployments.cascade.audit.store import detect_damage
from deployments.config.models.verifier import VerifierConfig
from deployments.schemas.verification.fingerprint import LoadedModel, hash_json
from deployments.schemas.verification.messages import Role


class SnapshotBuilder:
    def __init__(self, verifier: str, config: VerifierConfig) -> None:
        self._verifier = verifier
        self._config = config
        # These take precedence over stored models, which another cluster on the same store may have registered.
        self._registered_models: dict[Role, str] = {}
        self._version = ""
        self._deployed = Deployed({}, {})
        self._raised_alarms: set[tuple[str, str]] | None = None
        self._effective_alarms = EffectiveAlarms({}, {})

    def save_model(self, connection: sqlite3.Connection, role: Role, model: LoadedModel) -> bool:
        """Store a running model's fingerprints. Return whether they replace different ones."""
        content = model.model_dump_json()
        previous_content = self._read_model_json(connection, role)
        if content != self._registered_models.get(role):
            row = [self._verifier, role, model.source, content]
            connection.execute("REPLACE INTO registered_models VALUES (?, ?, ?, ?)", row)
            self._registered_models[role] = content
        return previous_content not in (None, content)

    def build_update(
        self,
        connection: sqlite3.Connection,
        cursor: SnapshotCursor,
        raised_alarms: set[tuple[str, str]],
        audit_errors: dict[str, str],
        prompt_key: bytes,
    ) -> SnapshotUpdate:
        """Return what a router that is at `cursor` needs in order to be up to date."""
        self._refresh_deployed(connection)
        if raised_alarms != self._raised_alarms:
            history = iter_certificates(connection)
            self._effective_alarms = resolve_alarms(raised_alarms, self._deployed.certificates, history)
            self._raised_alarms = raised_alarms
        [max_rowid] = connection.execute("SELECT coalesce(max(rowid), 0) FROM overruled").fetchone()
        is_incremental = cursor.version == self._version and cursor.overruled_rowid <= max_rowid
        overruled = connection.execute(
            "SELECT evidence, prompt FROM overruled WHERE rowid > ?", [cursor.overruled_rowid if is_incremental else 0]
        )
        active_hashes = {certificate.calibration_hash for certificate in self._deployed.certificates.values()}
        return SnapshotUpdate(
            cursor=SnapshotCursor(self._version, max_rowid),
            deployed=None if is_incremental else self._deployed,
            overruled=[row for row in overruled if row[0] in active_hashes],
            alarms=self._effective_alarms.monitor_names,
            reused_row_shares=self._effective_alarms.reused_row_shares,
            audit_errors=audit_errors,
            prompt_key=prompt_key,
        )

    def _refresh_deployed(self, connection: sqlite3.Connection) -> None:
        """Reload `_deployed` if the active certificates or the registered models have changed."""
        active = find_active_certificates(connection, self._verifier, self._config)
        model_contents = {role: self._read_model_json(connection, role) for role in get_args(Role)}
        version = hash_json([active, model_contents])
        if version == self._version:
            return
        certificates = {}
        for task, entry in active.items():
            configured = self._config.tasks[task].certificate if task in self._config.tasks else None
            certificate = read_certificate(connection, entry.id) or configured
            if certificate:
                certificates[task] = certificate
        with detect_damage("a registered model"):
            models = {role: LoadedModel.model_validate_json(text) for role, text in model_contents.items() if text}
        self._deployed = Deployed(certificates, models)
        self._version = version
        # Makes `build_update` resolve the alarms again, for the new certificates.
        self._raised_alarms = None

    def _read_model_json(self, connection: sqlite3.Connection, role: Role) -> str | None:
        """Return the JSON of the model registered for `role`, from memory or else from the store, or None."""
        if role in self._registered_models:
            return self._registered_models[role]
        model_config = getattr(self._config, role)
        row = connection.execute(
            "SELECT content FROM registered_models WHERE (verifier, role, source) = (?1, ?2, ?3) UNION ALL "
            "SELECT content FROM loaded_models WHERE (verifier, role) = (?1, ?2)",
            [self._verifier, role, model_config and model_config.source],
        ).fetchone()
        return row[0] if row else None

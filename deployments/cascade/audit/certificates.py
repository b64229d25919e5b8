"""Stores certificates and their weights, and determines which certificate is in force for each task."""

import sqlite3
import time
from collections.abc import Iterator
from typing import NamedTuple

from deployments.cascade.audit.store import detect_damage
from deployments.config.models.verifier import VerifierConfig
from deployments.schemas.verification.certificate import Certificate

_NO_CERTIFICATE = ""


class ActiveCertificate(NamedTuple):
    id: str
    loaded_at: float  # 0 if it was not loaded at run time by this release


def save_certificate(connection: sqlite3.Connection, certificate: Certificate, weights: bytes | None) -> None:
    """Store `certificate` and its `weights`, without activating it."""
    if certificate.learned and weights:
        connection.execute("REPLACE INTO weights VALUES (?, ?)", [certificate.learned.weights_sha256, weights])
    # Calibrating the same rows again gives the same id, and may add a sketch to a certificate that had none.
    connection.execute(
        "INSERT INTO certificates VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET content = ?2 "
        "WHERE json_extract(content, '$.calibration.rows_sketch') IS NULL",
        [certificate.id, certificate.model_dump_json(exclude_unset=True), time.time()],
    )


def activate_certificate(
    connection: sqlite3.Connection, verifier: str, config: VerifierConfig, task: str, certificate_id: str
) -> None:
    """Put a saved certificate in force wherever the config names the same certificate for `task` as `config` does."""
    connection.execute(
        "REPLACE INTO loaded_certificates VALUES (?, ?, ?, ?, ?)",
        [verifier, task, _get_configured_id(config, task), certificate_id, time.time()],
    )


def find_active_certificates(
    connection: sqlite3.Connection, verifier: str, config: VerifierConfig
) -> dict[str, ActiveCertificate]:
    """Return, by task, the latest certificate that was loaded over the configured one, or else the configured one.

    Starting a ledger changes no row, so two clusters with different configs can share a store.
    """
    active = {
        name: ActiveCertificate(task.certificate.id, 0) for name, task in config.tasks.items() if task.certificate
    }
    rows = connection.execute(
        "SELECT task, coalesce(configured_id, ?2), id, 0 AS loaded_at FROM in_force "
        "WHERE verifier = ?1 AND id IS NOT NULL UNION ALL "
        "SELECT task, configured_id, id, loaded_at FROM loaded_certificates WHERE verifier = ?1 ORDER BY loaded_at",
        [verifier, _NO_CERTIFICATE],
    )
    for task, configured_id, certificate_id, loaded_at in rows:
        if task not in config.tasks or configured_id == _get_configured_id(config, task):
            active[task] = ActiveCertificate(certificate_id, loaded_at)
    return active


def read_certificate(connection: sqlite3.Connection, certificate_id: str) -> Certificate | None:
    row = connection.execute("SELECT content FROM certificates WHERE id = ?", [certificate_id]).fetchone()
    return _parse_certificate(certificate_id, row[0]) if row else None


def iter_certificates(connection: sqlite3.Connection) -> Iterator[Certificate]:
    """Yield every certificate that was ever in force."""
    for certificate_id, content in connection.execute("SELECT id, content FROM certificates"):
        yield _parse_certificate(certificate_id, content)


def _parse_certificate(certificate_id: str, content: str) -> Certificate:
    with detect_damage(f"certificate {certificate_id}"):
        return Certificate.model_validate_json(content)


def _get_configured_id(config: VerifierConfig, task: str) -> str:
    """Return the id of the certificate that `config` names for `task`, or _NO_CERTIFICATE."""
    certificate = config.tasks[task].certificate if task in config.tasks else None
    return certificate.id if certificate else _NO_CERTIFICATE

"""A router's copy of the ledger's state for one verifier."""

import hmac
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from deployments.cascade.tasks import TaskRegistry
from deployments.schemas.verification.certificate import Certificate
from deployments.schemas.verification.fingerprint import LoadedModel
from deployments.schemas.verification.messages import Decision, Role

MAX_SNAPSHOT_AGE_S = 1.0  # no decision uses an older snapshot, so this bounds how late a router sees an alarm
MISS_RATE_PREFIX = "miss:"  # followed by a label, the name of that label's miss-rate monitor


class SnapshotCursor(NamedTuple):
    """What a router already has, so that the ledger sends only the changes."""

    version: str = ""  # a hash of the certificates in force and the registered models
    overruled_rowid: int = 0


@dataclass(frozen=True)
class Deployed:
    """The part of the state that changes only on a load or a deploy."""

    certificates: dict[str, Certificate]  # by task
    models: dict[Role, LoadedModel]


@dataclass(frozen=True)
class SnapshotUpdate:
    cursor: SnapshotCursor
    deployed: Deployed | None  # None if it is unchanged; otherwise `overruled` is complete, and not incremental
    overruled: list[tuple[str, str]]  # (calibration hash, keyed prompt hash)
    alarms: dict[str, set[str]]  # monitor names by calibration hash
    reused_row_shares: dict[str, float]  # by task: the share of its rows that an alarmed certificate had
    audit_errors: dict[str, str]  # by task: why its audit is not working
    prompt_key: bytes


@dataclass(frozen=True)
class LedgerSnapshot:
    tasks: TaskRegistry
    certificates: Mapping[str, Certificate]
    models: Mapping[Role, LoadedModel] = field(default_factory=dict)
    alarms: Mapping[str, Set[str]] = field(default_factory=dict)
    reused_row_shares: Mapping[str, float] = field(default_factory=dict)
    audit_errors: Mapping[str, str] = field(default_factory=dict)
    overruled: dict[str, set[str]] = field(default_factory=dict)  # keyed prompt hashes by calibration hash
    prompt_key: bytes = b""
    read_error: str | None = None  # if set, the ledger could not be read, and `certificates` are the last known ones

    def stops_all_decisions(self, certificate: Certificate) -> bool:
        """Return whether `certificate` has a pooled bound and an alarm. Stopping one label would change its mix."""
        return certificate.pooled and certificate.calibration_hash in self.alarms

    def stops_decision(self, certificate: Certificate, decision: Decision) -> bool:
        """Return whether a drift alarm forbids serving `decision`. A label's miss-rate alarm stops all other labels."""
        alarms = self.alarms.get(certificate.calibration_hash, ())
        if any(name.startswith(MISS_RATE_PREFIX) and name != MISS_RATE_PREFIX + decision for name in alarms):
            return True
        return certificate.is_stopped(decision, alarms)

    def is_overruled(self, certificate: Certificate, prompt_hash: str) -> bool:
        """Return whether an audit found that the reference model disagrees with the stand-in model on this prompt."""
        keyed_hashes = self.overruled.get(certificate.calibration_hash)
        return keyed_hashes is not None and compute_keyed_hash(self.prompt_key, prompt_hash) in keyed_hashes


def compute_keyed_hash(key: bytes, prompt_hash: str) -> str:
    """Return the HMAC under which a prompt hash is stored, so that stored files cannot confirm a guessed prompt."""
    return hmac.digest(key, prompt_hash.encode(), "sha256").hex()

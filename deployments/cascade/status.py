"""Builds each task's entry in `GET /v1/certificates`."""

from collections.abc import Mapping
from contextlib import suppress

from deployments.cascade.audit.monitors import MonitorKey
from deployments.cascade.audit.snapshot import MISS_RATE_PREFIX, LedgerSnapshot
from deployments.cascade.cascade import Cascade
from deployments.cascade.scorer_client import TaskNotDeployedError
from deployments.cascade.stats.monitor import Monitor
from deployments.common.errors import UnavailableError
from deployments.schemas.verification.certificate import POOLED, Certificate
from deployments.schemas.verification.fingerprint import hash_json
from deployments.schemas.verification.messages import ClassStatus, LevelStatus, MissRateStatus, Status, TaskStatus

Monitors = Mapping[MonitorKey, Monitor]
_UNUSED_MONITOR = Monitor(alpha=0)


async def list_task_statuses(cascade: Cascade) -> list[TaskStatus]:
    snapshot = await cascade.snapshots.get_snapshot(max_age_s=0)
    monitors: Monitors = {}
    with suppress(UnavailableError):
        monitors = await cascade.ledger.remote_fail_fast.get_monitors()
    return [await build_task_status(cascade, task, snapshot, monitors) for task in snapshot.tasks.names]


async def build_task_status(cascade: Cascade, task: str, snapshot: LedgerSnapshot, monitors: Monitors) -> TaskStatus:
    certificate = snapshot.certificates.get(task)
    definition = snapshot.tasks.get_definition(task)
    stale_reason = await cascade.staleness.check_all_models(task, snapshot)
    status, detail = _classify_task(task, snapshot, stale_reason)
    levels = (
        [_build_level_status(certificate, alpha, monitors) for alpha in certificate.policies] if certificate else []
    )
    return {
        "model": cascade.name,
        "task": task,
        "fields": definition.fields,
        "labels": definition.labels,
        "definition": snapshot.tasks.loaded.get(task),
        "answer_tokens": None if definition.labels else cascade.config.get_answer_tokens(task),
        "status": status,
        "detail": detail,
        "certificate_id": certificate.id if certificate else None,
        "reference_id": await _get_reference_id(cascade, task, snapshot),
        "audit_rate": cascade.config.audit.rate,
        "has_miss_rate_bound": any(level["miss_rates"] for level in levels),
        "levels": levels,
    }


async def _get_reference_id(cascade: Cascade, task: str, snapshot: LedgerSnapshot) -> str | None:
    """Return a hash of the reference model and the task's prompt, or None if the model has never reported them."""
    try:
        registered_model = snapshot.models.get("reference")
        fingerprint = await cascade.reference.get_latest_fingerprint(task, snapshot.tasks, registered_model)
    except TaskNotDeployedError:
        return None
    return hash_json([fingerprint.get_exact_fields(), fingerprint.endpoint])[:16] if fingerprint else None


def _classify_task(task: str, snapshot: LedgerSnapshot, stale_reason: str | None) -> tuple[Status, str | None]:
    """Return the task's status, and for any status but `in_force` a message that explains it."""
    certificate = snapshot.certificates.get(task)
    if snapshot.read_error:
        return "audit_unavailable", snapshot.read_error
    if certificate is None:
        return "no_certificate", "calibrate this task to have decisions served"
    if stale_reason:
        return "stale_certificate", stale_reason
    stopped_labels = _list_stopped_labels(certificate, snapshot)
    if stopped_labels:
        return "drift", (
            f"{' and '.join(stopped_labels)} decisions escalate until a certificate from mostly new rows is loaded; "
            f"about {snapshot.reused_row_shares.get(task, 1):.0%} of this one's rows are those under which the drift "
            "alarm tripped"
        )
    if task in snapshot.audit_errors:
        return "audit_unavailable", snapshot.audit_errors[task]
    return "in_force", None


def _list_stopped_labels(certificate: Certificate, snapshot: LedgerSnapshot) -> list[str]:
    """Return the labels that a drift alarm stops from being served, or ["all"]."""
    if certificate.calibration_hash not in snapshot.alarms:
        return []
    if snapshot.stops_all_decisions(certificate):
        return ["all"]
    return [label for label in certificate.decisions if snapshot.stops_decision(certificate, label)]


def _build_level_status(certificate: Certificate, alpha: float, monitors: Monitors) -> LevelStatus:
    """Return the thresholds and the drift monitors' counts of `certificate` at `alpha`."""
    policy = certificate.policies[alpha]
    last_thresholds = policy.stages[-1].thresholds if policy.stages else {}

    def build_bound_status(label: str) -> ClassStatus:
        monitor = monitors.get(
            MonitorKey(certificate.calibration_hash, alpha, certificate.get_bound_name(label)), _UNUSED_MONITOR
        )
        threshold = min(last_thresholds.values(), default=None) if certificate.pooled else last_thresholds.get(label)
        return {
            "threshold": threshold,
            "coverage": policy.coverage.get(label),
            "audits": monitor.audits,
            "disagreements": monitor.disagreements,
            "evidence": monitor.martingale_value,
            "alarmed": monitor.alarmed,
        }

    def build_miss_rate_status(label: str) -> MissRateStatus:
        monitor = monitors.get(
            MonitorKey(certificate.calibration_hash, alpha, MISS_RATE_PREFIX + label), _UNUSED_MONITOR
        )
        return {
            "max_miss_rate": policy.max_miss_rates[label],
            "audits": monitor.audits,
            "misses": monitor.disagreements,
            "alarmed": monitor.alarmed,
        }

    bound_labels = [POOLED] if certificate.pooled else certificate.decisions
    level = LevelStatus(
        alpha=alpha,
        stand_ins=[stage.name for stage in policy.stages],
        bounds={label: build_bound_status(label) for label in bound_labels},
        miss_rates={label: build_miss_rate_status(label) for label in policy.max_miss_rates},
    )
    if not (certificate.labels or certificate.pooled):
        level["YES"] = level["bounds"]["YES"]
        level["NO"] = level["bounds"]["NO"]
    return level

"""Puts a certificate in force."""

from deployments.cascade.cascade import Cascade
from deployments.cascade.measurement import fetch_fingerprint
from deployments.cascade.staleness import get_stale_reason
from deployments.cascade.status import build_task_status
from deployments.cascade.tasks import TaskRegistry
from deployments.common.errors import BadRequestError, UnavailableError
from deployments.schemas.verification.certificate import Certificate
from deployments.schemas.verification.messages import QUANTIZED, TaskStatus


async def load_certificate(
    cascade: Cascade, task: str, certificate: Certificate, weights: bytes | None = None
) -> TaskStatus:
    """Validate, store and activate `certificate`, and return the task's status. Raise BadRequestError if it is stale.

    The status names another certificate if a concurrent load won.
    """
    tasks = TaskRegistry(cascade.config, {})
    tasks.define_task(task, None if task in cascade.config.tasks else certificate.definition)
    running = await fetch_fingerprint(cascade, task, tasks, include_stand_in=QUANTIZED in certificate.stage_names)
    stale_reason = get_stale_reason(certificate, task, cascade.config, running.stand_in, running.reference)
    if stale_reason:
        raise BadRequestError(f"certificate: it would be stale, since {stale_reason}")
    await cascade.learned_stage.validate_certificate(certificate, weights)

    ledger = cascade.ledger.remote  # these calls wait for a ledger that is restarting
    await ledger.install_certificate(cascade.name, task, certificate, weights, cascade.snapshots.reader_id)
    cascade.snapshots.invalidate()
    cascade.staleness.clear_stage_faults(certificate)
    try:
        snapshot = await cascade.snapshots.wait_for_snapshot()
        monitors = await ledger.get_monitors()
    except UnavailableError as error:
        raise UnavailableError(f"the certificate was stored, but the task's status cannot be read: {error}") from None
    return await build_task_status(cascade, task, snapshot, monitors)

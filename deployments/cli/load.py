"""`appellate load`: installs a certificate in the running service."""

import base64
from argparse import Namespace
from typing import Any

from deployments.cli.client import Client
from deployments.common.errors import SetupError
from deployments.schemas.verification.certificate import CERTIFICATE_FILE, Certificate, read_certificate, read_weights


def run_load(options: Namespace) -> None:
    """Run `appellate load`: upload a certificate and its weights, and raise unless the service now serves it."""
    path = options.certificate / CERTIFICATE_FILE if options.certificate.is_dir() else options.certificate
    certificate = read_certificate(path)
    weights = read_weights(certificate, path.parent)
    task = options.task or certificate.task
    if not task:
        raise SetupError("the certificate names no task; give --task")
    client = Client(options.url, admin=True)
    body = {
        "model": options.model if certificate.definition else client.fetch_task_status(task, options.model)["model"],
        "task": task,
        "certificate": certificate.model_dump(exclude_unset=True),
        "weights": weights and base64.b64encode(weights).decode(),
    }
    check_load_status(certificate, client.send_with_retries("/v1/certificates", body))
    print(f"{task} now has certificate {certificate.id}: in force.")


def check_load_status(certificate: Certificate, status: dict[str, Any]) -> None:
    """Raise unless the task's `status` shows that `certificate` is in force and can serve a decision."""
    task = status["task"]
    if status["certificate_id"] != certificate.id:
        raise SetupError(
            f"a concurrent load replaced certificate {certificate.id}; {task} now has {status['certificate_id']}"
        )
    if status["status"] != "in_force":
        raise SetupError(f"{task} now has certificate {certificate.id}, but {status['status']}: {status['detail']}")
    if not any(stage.thresholds for policy in certificate.policies.values() for stage in policy.stages):
        raise SetupError(f"{task} now has certificate {certificate.id}, but it has no threshold: every row escalates")

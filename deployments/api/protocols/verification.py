"""The native routes for verification and certificates."""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Base64Bytes, Discriminator, Tag
from typing_extensions import TypedDict

from deployments.api.routing import ProtocolRouter, RouteOptions
from deployments.cascade.loading import load_certificate
from deployments.cascade.measurement import measure_prompts
from deployments.operations.wiring import Operations
from deployments.schemas.base import RequestModel, Text
from deployments.schemas.verification.certificate import Certificate
from deployments.schemas.verification.messages import (
    Features,
    FeaturesRequest,
    Measurement,
    MeasureRequest,
    TaskStatus,
    Verdict,
    Verdicts,
    VerifyMany,
    VerifyOne,
)


def _select_verify_schema(body: Any) -> str:
    """Return the tag of the `VerifyBody` member that must validate `body`."""
    is_batch = isinstance(body, dict) and body.get("items") is not None
    return "as many" if is_batch else "as one"


VerifyBody = Annotated[
    Annotated[VerifyOne, Tag("as one")] | Annotated[VerifyMany, Tag("as many")], Discriminator(_select_verify_schema)
]
_EXAMPLE_FIELDS = {"passage": "Paris is the capital of France.", "question": "is paris in france"}
_SINGLE_EXAMPLE = {"task": "passage-question", "fields": _EXAMPLE_FIELDS, "alpha": 0.05}
_BATCH_EXAMPLE = {"task": "passage-question", "items": [{"fields": _EXAMPLE_FIELDS}]}


class InstallBody(RequestModel):
    task: Text
    certificate: Certificate
    weights: Base64Bytes | None = None  # the weights of the certificate's learned stages
    model: Text | None = None


class TaskList(TypedDict):
    tasks: list[TaskStatus]


def create_router(operations: Operations) -> APIRouter:
    verification = operations.verification
    router = ProtocolRouter("verification", operations.registry)

    def check_item_count(raw_body: Any) -> None:
        """Raise if `items` is over the limit, so that no time is spent on validating each item."""
        if isinstance(raw_body, dict) and isinstance(raw_body.get("items"), list):
            operations.registry.check_count_limit(raw_body["items"], "items")

    @router.register_endpoint(
        "POST",
        ["/v1/verify"],
        name="verify",
        options=RouteOptions(check_raw_body=check_item_count),
        examples={"one": _SINGLE_EXAMPLE, "many": _BATCH_EXAMPLE},
    )
    async def verify_prompts(body: VerifyBody) -> Verdict | Verdicts:
        """Decide each prompt, and escalate those that no certificate covers"""
        return await verification.verify(body)

    @router.register_endpoint(
        "POST",
        ["/v1/measure"],
        name="measure",
        options=RouteOptions(access="admin_key", check_raw_body=check_item_count),
        examples={"rows": _BATCH_EXAMPLE},
    )
    async def measure_predictions(body: MeasureRequest) -> Measurement:
        """Return the stand-in's and the reference's outputs, for calibration"""
        return await measure_prompts(verification.get_cascade(body.model), body)

    @router.register_endpoint(
        "POST",
        ["/v1/measure/features"],
        name="features",
        options=RouteOptions(access="admin_key"),
        examples={"one": {"model": "embedder", "inputs": [_EXAMPLE_FIELDS["passage"]]}},
    )
    async def measure_features(body: FeaturesRequest) -> Features:
        """Return an embedder's or a classifier's outputs, for training a stand-in"""
        return await verification.measure_features(body)

    @router.register_endpoint("GET", ["/v1/certificates"], name="statuses")
    async def list_task_statuses() -> TaskList:
        """List each task's thresholds, coverage and audit state"""
        return {"tasks": await verification.list_statuses()}

    @router.register_endpoint("POST", ["/v1/certificates"], name="install", options=RouteOptions(access="admin_key"))
    async def install_certificate(body: InstallBody) -> TaskStatus:
        """Activate a certificate for a task"""
        return await load_certificate(verification.get_cascade(body.model), body.task, body.certificate, body.weights)

    @router.register_endpoint("GET", ["/v1/certificates/{id}"], name="certificate", response_model=Certificate)
    async def get_certificate(id: str) -> dict[str, Any]:
        """Return an active or a previous certificate"""
        certificate = await verification.get_certificate(id)
        return certificate.model_dump(exclude_unset=True)

    return router

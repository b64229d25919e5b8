"""The interface of a verifier's reference model."""

from typing import Protocol

from deployments.cascade.tasks import TaskRegistry
from deployments.schemas.verification.fingerprint import LoadedModel, ModelFingerprint
from deployments.schemas.verification.messages import LabelPrediction, Prompt


class Reference(Protocol):
    async def predict(self, prompts: list[Prompt], tasks: TaskRegistry) -> list[LabelPrediction]:
        """Return one prediction per prompt, with either a `decision` or an `error`. Never raise a ServiceError."""

    def retain_predictions(
        self, prompts: list[Prompt], predictions: list[LabelPrediction], tasks: TaskRegistry
    ) -> None:
        """Keep paid predictions of a request that failed, so that the client's retry is not billed for them."""

    async def fetch_fingerprint(self, task: str, tasks: TaskRegistry) -> ModelFingerprint:
        """Return the running model's fingerprint for `task`. Wait for the model if it is starting."""

    async def get_latest_fingerprint(
        self, task: str, tasks: TaskRegistry, registered_model: LoadedModel | None
    ) -> ModelFingerprint | None:
        """Return the last known fingerprint without waiting. `registered_model` is the ledger's record of the model."""

    async def describe_model(self) -> dict[str, str | int]:
        """Return the model's name, device and other details for a calibration report."""

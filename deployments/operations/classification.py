"""Classification."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from deployments.common.context import current_request
from deployments.operations.registry import ModelRegistry
from deployments.schemas.base import BoundedList, RequestModel
from deployments.schemas.classification import ClassificationResult, ClassifierApi, ClassifyRequest, Parts, Prediction
from deployments.schemas.deployment import Deployment


class ClassifierBody(RequestModel):
    inputs: Annotated[
        BoundedList[Parts], BeforeValidator(lambda inputs: [inputs] if isinstance(inputs, str) else inputs)
    ]
    parameters: RequestModel = RequestModel()


class Classification:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._classifiers: Mapping[str, Deployment[ClassifierApi]] = registry.deployments

    async def classify(self, request: ClassifyRequest) -> ClassificationResult:
        name = self._registry.resolve_model(request.model, "classifier")
        self._registry.check_count_limit(request.inputs, "inputs")
        with self._registry.observe_request(name):
            return await self._classifiers[name].remote.classify(request)

    async def handle_payload(self, model_name: str, payload: Any) -> list[list[Prediction]]:
        """Handle `POST /models/{name}`, in the format of Hugging Face's text-classification task."""
        body = ClassifierBody.parse_request(payload)
        result = await self.classify(ClassifyRequest(inputs=body.inputs, model=model_name))
        current_request.get().report_truncation(result.truncated)
        return result.rank_labels()

"""A reference that runs in a deployment of this application."""

from deployments.cascade.reference.base import Reference
from deployments.cascade.scorer_client import ScorerClient, bisect_rejected_batch
from deployments.cascade.tasks import TaskRegistry
from deployments.common.errors import (
    BadRequestError,
    DeadlineExceededError,
    NoLabelError,
    OverloadedError,
    ServiceError,
    UnavailableError,
)
from deployments.schemas.verification.messages import LabelPrediction, Prompt


class ReplicaReference(ScorerClient, Reference):
    async def predict(self, prompts: list[Prompt], tasks: TaskRegistry) -> list[LabelPrediction]:
        definitions = tasks.get_call_definitions(prompts)

        async def score_prompts(batch: list[Prompt]) -> list[LabelPrediction]:
            try:
                # Empty thresholds allow batching, which may change a margin but not a decision.
                reply = await self.deployment.remote.score_prompts(batch, definitions, [{}] * len(batch))
            except BadRequestError:
                raise
            except (OverloadedError, DeadlineExceededError) as error:
                return [LabelPrediction(error=error)] * len(batch)
            except ServiceError as error:
                return [LabelPrediction(error=UnavailableError(f"the reference cannot answer: {error}"))] * len(batch)
            return [_finalize_prediction(prediction) for prediction in reply.predictions]

        return await bisect_rejected_batch(score_prompts, prompts, lambda error: LabelPrediction(error=error))

    def retain_predictions(
        self, prompts: list[Prompt], predictions: list[LabelPrediction], tasks: TaskRegistry
    ) -> None:
        """Do nothing. Only a paid endpoint caches a failed request's predictions, so that a retry is not billed."""


def _finalize_prediction(prediction: LabelPrediction) -> LabelPrediction:
    """Count the prompt as one reference call, and attach an error if the model's logits were not finite."""
    error = None if prediction.decision else NoLabelError("the reference cannot answer: its output is non-finite")
    return prediction._replace(error=error, call_count=1)

"""The stage that runs the verifier's quantized language model."""

import math

from deployments.cascade.audit.snapshot import LedgerSnapshot
from deployments.cascade.scorer_client import ScorerClient, bisect_rejected_batch
from deployments.cascade.stages.base import Stage, StageInput, StageResult
from deployments.cascade.staleness import StalenessChecker
from deployments.common.errors import (
    BadRequestError,
    DeadlineExceededError,
    OverloadedError,
    ServiceError,
    UnencodableTextError,
)
from deployments.schemas.verification.messages import LabelPrediction

_UNAVAILABLE = StageResult(reason="stand_in_unavailable")


class QuantizedStage(Stage):
    def __init__(self, scorer: ScorerClient | None, staleness: StalenessChecker) -> None:
        self._scorer = scorer
        self._staleness = staleness

    async def predict(self, inputs: list[StageInput], snapshot: LedgerSnapshot) -> list[StageResult]:
        """Score `inputs` with the quantized model. A prompt that it rejects escalates: the reference may accept it."""
        return await bisect_rejected_batch(lambda batch: self._score_batch(batch, snapshot), inputs, _convert_rejection)

    async def _score_batch(self, inputs: list[StageInput], snapshot: LedgerSnapshot) -> list[StageResult]:
        if self._scorer is None:
            return [_UNAVAILABLE] * len(inputs)
        prompts = [item.prompt for item in inputs]
        definitions = snapshot.tasks.get_call_definitions(prompts)
        thresholds = [item.thresholds for item in inputs]
        try:
            reply = await self._scorer.deployment.remote_fail_fast.score_prompts(prompts, definitions, thresholds)
        except (BadRequestError, OverloadedError, DeadlineExceededError):
            raise
        except ServiceError:
            return [_UNAVAILABLE] * len(inputs)
        # A replacement replica may hold another model, so check the fingerprint in this very reply.
        stale_tasks = set()
        for task in {prompt.task for prompt in prompts if prompt.task}:
            if await self._staleness.check_stand_in_reply(task, snapshot, reply.model):
                stale_tasks.add(task)
        return [
            _convert_prediction(prediction, prompt.task in stale_tasks)
            for prompt, prediction in zip(prompts, reply.predictions, strict=True)
        ]


def _convert_prediction(prediction: LabelPrediction, is_stale: bool) -> StageResult:
    if prediction.decision is None or not math.isfinite(prediction.margin):
        return StageResult(reason="non_finite")
    return StageResult(prediction.decision, prediction.margin, "stale_certificate" if is_stale else None)


def _convert_rejection(error: BadRequestError) -> StageResult:
    return StageResult(reason="novel_input") if isinstance(error, UnencodableTextError) else _UNAVAILABLE

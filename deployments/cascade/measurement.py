"""Runs a verifier's models on some prompts and returns their raw outputs, for calibration."""

import time
from typing import Any

from deployments.cascade.cascade import Cascade
from deployments.cascade.scorer_client import ScorerClient, bisect_rejected_batch
from deployments.cascade.tasks import TaskRegistry
from deployments.common.errors import BadRequestError, ServiceError
from deployments.schemas.verification.fingerprint import Fingerprint
from deployments.schemas.verification.messages import LabelPrediction, Measurement, MeasureRequest, Prompt, Role


async def measure_prompts(cascade: Cascade, request: MeasureRequest) -> Measurement:
    """Return each requested model's raw outputs and time. Models run sequentially; a failed item gets an `error`."""
    snapshot = await cascade.snapshots.get_snapshot()
    tasks = TaskRegistry(cascade.config, snapshot.certificates)
    task = request.task or ""
    tasks.define_task(task, request.definition)
    prompts = _assign_tasks(request.get_prompts(), task, tasks)
    default_roles: list[Role] = ["stand_in", "reference"] if cascade.stand_in else ["reference"]
    roles = default_roles if request.roles is None else request.roles

    records: list[dict[str, Any]] = [{} for _ in prompts]
    seconds: dict[Role, float] = {}
    models: dict[Role, dict[str, str | int]] = {}
    if "stand_in" in roles:
        if cascade.stand_in is None:
            raise BadRequestError("roles: this verifier has no stand_in")
        predictions, seconds["stand_in"] = await _measure_stand_in(cascade.stand_in, prompts, tasks)
        models["stand_in"] = await cascade.stand_in.describe_model()
        for record, prediction in zip(records, predictions, strict=True):
            record["decision"] = prediction.decision
            record["margin"] = prediction.margin if prediction.decision else None
            record |= _describe_error(prediction.error)
    if "reference" in roles:
        started_at = time.perf_counter()
        predictions = await cascade.reference.predict(prompts, tasks) if prompts else []
        seconds["reference"] = time.perf_counter() - started_at
        models["reference"] = await cascade.reference.describe_model()
        for record, prediction in zip(records, predictions, strict=True):
            record["reference_decision"] = prediction.decision
            record["reference_probabilities"] = prediction.probabilities
            record["reference_calls"] = prediction.call_count
            record |= _describe_error(prediction.error)

    definition = tasks.get_definition(task)
    return {
        "model": cascade.name,
        "seconds": seconds,
        "records": records,
        "fingerprint": await fetch_fingerprint(cascade, task, tasks, include_stand_in="stand_in" in roles),
        "models": models,
        "answer_tokens": None if definition.labels else cascade.config.get_answer_tokens(task),
        "audit_rate": cascade.config.audit.rate,
        "feature_models": [] if prompts else await cascade.features.select_defaults(definition.decisions),
    }


async def fetch_fingerprint(cascade: Cascade, task: str, tasks: TaskRegistry, include_stand_in: bool) -> Fingerprint:
    """Ask the running models for their fingerprints for `task`."""
    stand_in = None
    if include_stand_in and cascade.stand_in:
        stand_in = await cascade.stand_in.fetch_fingerprint(task, tasks)
    return Fingerprint(stand_in=stand_in, reference=await cascade.reference.fetch_fingerprint(task, tasks))


def _assign_tasks(prompts: list[Prompt], task: str, tasks: TaskRegistry) -> list[Prompt]:
    assigned = []
    for index, prompt in enumerate(prompts):
        try:
            assigned.append(tasks.assign_task(prompt))
        except BadRequestError as error:
            raise error.add_item_index(index, len(prompts)) from None
    if any(prompt.task != task for prompt in assigned):
        raise BadRequestError(f"items: they must all belong to the task {task}")
    return assigned


async def _measure_stand_in(
    stand_in: ScorerClient, prompts: list[Prompt], tasks: TaskRegistry
) -> tuple[list[LabelPrediction], float]:
    """Return the stand-in model's predictions with unbatched margins, and the seconds that batched scoring takes."""
    remote = stand_in.deployment.remote
    definitions = tasks.get_call_definitions(prompts)
    durations = []

    async def score_prompts(batch: list[Prompt]) -> list[LabelPrediction]:
        started_at = time.perf_counter()
        # Empty thresholds allow batching; omitting the argument requests unbatched margins.
        reply = await remote.score_prompts(batch, definitions, [{}] * len(batch))
        durations.append(time.perf_counter() - started_at)
        if not reply.exact:
            reply = await remote.score_prompts(batch, definitions)
        return reply.predictions

    predictions = await bisect_rejected_batch(score_prompts, prompts, lambda error: LabelPrediction(error=error))
    return predictions, sum(durations)


def _describe_error(error: ServiceError | None) -> dict[str, str]:
    return {"error": str(error), "code": error.code} if error else {}

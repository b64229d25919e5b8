"""The calibration pipeline's `Measurer`, implemented with the service's /v1/measure routes."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

from deployments.cascade.calibration.pipeline.inputs import (
    FeatureResult,
    PromptResult,
    TaskContext,
    create_item_error,
)
from deployments.cli.batching import MIN_BATCH_SIZE, adjust_batch_size, send_with_bisection
from deployments.cli.client import Client
from deployments.common.errors import NoLabelError, ServiceError
from deployments.schemas.verification.certificate import FeatureModel
from deployments.schemas.verification.fingerprint import Fingerprint
from deployments.schemas.verification.messages import LabelPrediction, Prompt, Role
from deployments.schemas.verification.task import TaskDefinition

Item = TypeVar("Item")
Result = TypeVar("Result")


class HttpMeasurer:
    def __init__(self, client: Client, model: str | None, task: str, definition: TaskDefinition | None) -> None:
        self._client = client
        self._definition = definition
        self._settings = {"model": model, "task": task, "definition": definition and definition.model_dump()}

    def fetch_context(self, labels: list[str] | None) -> tuple[TaskContext, list[str]]:
        """Return the task's context, and the feature models that the service suggests for it."""
        reply = self._client.send_with_retries("/v1/measure", {**self._settings, "items": []})
        context = TaskContext(
            task=str(self._settings["task"]),
            labels=labels,
            definition=self._definition,
            answer_tokens=reply["answer_tokens"],
            audit_rate=reply["audit_rate"],
            fingerprint=Fingerprint.model_validate(reply["fingerprint"]),
            models=reply["models"],
        )
        return context, reply["feature_models"]

    def measure_prompts(self, prompts: list[Prompt], role: Role) -> Iterator[list[PromptResult]]:
        def send_batch(batch: list[Prompt]) -> list[PromptResult]:
            items = [prompt.model_dump(exclude_none=True) for prompt in batch]
            reply = self._client.send_with_retries("/v1/measure", {**self._settings, "items": items, "roles": [role]})
            fingerprint = Fingerprint.model_validate(reply["fingerprint"])
            seconds = reply["seconds"].get(role, 0) / len(batch)
            return [PromptResult(_parse_record(record, role), seconds, fingerprint) for record in reply["records"]]

        title = role.replace("_", "-")
        return _send_batches(prompts, send_batch, lambda error: PromptResult(LabelPrediction(error=error)), title)

    def measure_features(self, texts: list[str], model_name: str) -> Iterator[list[FeatureResult | ServiceError]]:
        def send_batch(batch: list[str]) -> list[FeatureResult | ServiceError]:
            reply = self._client.send_with_retries("/v1/measure/features", {"model": model_name, "inputs": batch})
            model = FeatureModel(max_length=reply["max_length"], probe=reply["probe"])
            return [FeatureResult(vector, reply["seconds"] / len(batch), model) for vector in reply["vectors"]]

        return _send_batches(texts, send_batch, lambda error: error, model_name)


def _parse_record(record: dict[str, Any], role: Role) -> LabelPrediction:
    call_count = record.get("reference_calls", 0)
    if record.get("code"):
        return LabelPrediction(error=create_item_error(record["code"], record["error"]), call_count=call_count)
    decision = record["reference_decision" if role == "reference" else "decision"]
    if decision is None:
        return LabelPrediction(error=NoLabelError("the model's output is not finite"), call_count=call_count)
    return LabelPrediction(
        decision, record.get("margin") or 0, record.get("reference_probabilities"), call_count=call_count
    )


def _send_batches(
    items: list[Item],
    send_batch: Callable[[list[Item]], list[Result]],
    create_error_result: Callable[[ServiceError], Result],
    title: str,
) -> Iterator[list[Result]]:
    """Send `items` in adaptively sized batches with a progress bar, and yield the results of each request."""
    batch_size = MIN_BATCH_SIZE
    offset = 0
    with tqdm(desc=title, total=len(items), unit="row", mininterval=1) as progress_bar:
        while offset < len(items):
            start_time = time.monotonic()
            batch = items[offset : offset + batch_size]
            yield from send_with_bisection(batch, send_batch, lambda _, error: [create_error_result(error)])
            offset += len(batch)
            progress_bar.update(len(batch))
            batch_size = adjust_batch_size(batch_size, time.monotonic() - start_time)

"""A reference behind an OpenAI-compatible chat endpoint. Each prompt gets its own decision or its own error."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from deployments.cascade.reference.base import Reference
from deployments.cascade.reference.call_registry import CallRegistry
from deployments.cascade.reference.chat_client import CallProgress, ChatClient
from deployments.cascade.reference.label_parser import parse_label
from deployments.cascade.reference.provider_reply import ProviderReply, ReplyKind
from deployments.cascade.reference.snapshot_tracker import SnapshotTracker
from deployments.cascade.tasks import TaskRegistry
from deployments.common.concurrency import gather_or_cancel
from deployments.common.context import current_request
from deployments.common.errors import (
    BillingError,
    ContextLengthError,
    DeadlineExceededError,
    NoLabelError,
    OverloadedError,
    PromptRefusedError,
    ServiceError,
    UnavailableError,
)
from deployments.config.models.verifier import EndpointConfig, VerifierConfig
from deployments.schemas.deployment import State
from deployments.schemas.verification.fingerprint import ANY_TASK, LoadedModel, ModelFingerprint, hash_json
from deployments.schemas.verification.messages import ENDPOINT, LabelPrediction, Prompt
from deployments.schemas.verification.snapshots import merge_snapshots
from deployments.schemas.verification.task import YES_NO, TaskDefinition, fill_template

_ENDPOINT_MARGIN = math.inf  # an endpoint returns no logits
_DOWN_STATE_TTL_S = 300  # without traffic, no reply would show a recovery
_ERRORS: dict[ReplyKind, tuple[type[ServiceError], str]] = {
    ReplyKind.COMPLETION: (NoLabelError, "the endpoint's reply is not one of the task's labels"),
    ReplyKind.PROMPT_REFUSED: (PromptRefusedError, "the endpoint refused this prompt"),
    ReplyKind.PROMPT_TOO_LONG: (
        ContextLengthError,
        "the prompt exceeds the endpoint's token limit, and is never truncated",
    ),
    ReplyKind.FIELD_REJECTED: (UnavailableError, "the endpoint rejected a request field"),
    ReplyKind.INVALID_REQUEST: (UnavailableError, "the endpoint rejected the request (check model and extra_body)"),
    ReplyKind.RATE_LIMITED: (OverloadedError, "the endpoint is rate-limited"),
    ReplyKind.SERVER_ERROR: (UnavailableError, "the endpoint failed"),
    ReplyKind.BILLING_ERROR: (BillingError, "the endpoint's account has no quota or credit (check its billing)"),
    ReplyKind.AUTHENTICATION_ERROR: (UnavailableError, "authentication failed (check the key in api_key_env)"),
    ReplyKind.NOT_FOUND: (UnavailableError, "the route or the model was not found (check endpoint and model)"),
    ReplyKind.UNEXPECTED_RESPONSE: (UnavailableError, "the endpoint's response is not a chat completion"),
}


class _Question(NamedTuple):
    messages: list[dict[str, str]]
    decisions_by_answer: dict[str, str]


class EndpointReference(Reference):
    """Runs in each router. The routers share the model snapshot of the endpoint's replies through the ledger."""

    def __init__(
        self,
        config: EndpointConfig,
        verifier: VerifierConfig,
        observe_call: Callable[[int, float], None],
        register_model: Callable[[LoadedModel], Awaitable[None]],
    ) -> None:
        """`observe_call` gets each HTTP call's status and duration. `register_model` stores a model in the ledger."""
        self._config = config
        self._verifier = verifier
        self._tasks = verifier.get_yes_no_tasks()
        self._client = ChatClient(config, observe_call)
        self._register_model = register_model
        self._registered_model: LoadedModel | None = None
        self._calls = CallRegistry()
        self._snapshots = SnapshotTracker()
        self._model = self._build_model()
        self._down_reason: str | None = None
        self._down_until = 0.0

    @property
    def state(self) -> State:
        """`down` after a billing or authentication error, until a completion succeeds. Calls are still attempted."""
        if time.monotonic() < self._down_until:
            return State("down", reason=self._down_reason)
        return State("ready", 1)

    async def predict(self, prompts: list[Prompt], tasks: TaskRegistry) -> list[LabelPrediction]:
        """Return a prediction per prompt. If the provider's model version changed, register it in the audit ledger."""
        predictions = await self._wait_for_predictions(self._build_questions(prompts, tasks))
        model = self._model
        if model is not self._registered_model and any(prediction.decision for prediction in predictions):
            with suppress(ServiceError):
                await self._register_model(model)
                self._registered_model = model
        return predictions

    def retain_predictions(
        self, prompts: list[Prompt], predictions: list[LabelPrediction], tasks: TaskRegistry
    ) -> None:
        for question, prediction in zip(self._build_questions(prompts, tasks), predictions, strict=True):
            self._calls.store_prediction(hash_json(question), prediction)

    async def fetch_fingerprint(self, task: str, tasks: TaskRegistry) -> ModelFingerprint:
        fingerprint = tasks.get_fingerprint(task, self._model)
        assert fingerprint is not None
        return fingerprint

    async def get_latest_fingerprint(
        self, task: str, tasks: TaskRegistry, registered_model: LoadedModel | None
    ) -> ModelFingerprint | None:
        """Return the fingerprint, adding the provider's model versions that `registered_model` has for the same URL."""
        fingerprint = await self.fetch_fingerprint(task, tasks)
        registered = registered_model.fingerprints.get(ANY_TASK) if registered_model else None
        if not registered or registered.endpoint != fingerprint.endpoint or registered.weights != fingerprint.weights:
            return fingerprint
        return fingerprint.model_copy(update={"snapshot": merge_snapshots(fingerprint.snapshot, registered.snapshot)})

    async def describe_model(self) -> dict[str, str | int]:
        return {"model": self._config.model, "device": ENDPOINT}

    async def _wait_for_predictions(self, questions: list[_Question]) -> list[LabelPrediction]:
        """Start or join a call for each question. One that is unfinished at the request's deadline gets an error."""
        with ExitStack() as cleanup:
            calls = []
            for question in questions:
                call = self._calls.join_call(hash_json(question), partial(self._fetch_prediction, question))
                cleanup.callback(self._calls.leave_call, call)
                calls.append(call)
            with suppress(TimeoutError):
                async with asyncio.timeout(current_request.get().deadline - time.monotonic()):
                    await gather_or_cancel(*(call.wait_for_result() for call in calls))
            return [call.deliver_prediction(self._build_timeout_prediction(call.progress)) for call in calls]

    def _build_model(self) -> LoadedModel:
        """Return the endpoint's fingerprints by task, from the config and the provider's current model versions."""
        url = self._client.url  # its credentials and query are left out, since they may hold a key that is rotated
        fingerprints = {}
        for name, task in self._tasks.items():
            answers = self._verifier.get_answers(name)
            fingerprints[name] = ModelFingerprint(
                weights=hash_json([self._config.model, self._config.extra_body]),
                template=hash_json([task.template, answers.positive, answers.negative]),
                tokenizer="",
                quantization="none",
                dtype=ENDPOINT,
                answer_ids=[],
                probes=[],
                endpoint=hash_json([url.scheme, url.host, url.port, url.path]),
                snapshot=self._snapshots.get_snapshot(),
            )
        return LoadedModel(source=self._config.source, fingerprints=fingerprints)

    def _build_questions(self, prompts: list[Prompt], tasks: TaskRegistry) -> list[_Question]:
        definitions = tasks.get_call_definitions(prompts)
        return [self._build_question(prompt, definitions) for prompt in prompts]

    def _build_question(self, prompt: Prompt, definitions: dict[str, TaskDefinition]) -> _Question:
        task_name = prompt.task or ANY_TASK
        task = definitions.get(task_name) or self._tasks[task_name]
        yes_no_answers = self._verifier.get_answers(task_name)
        answers = task.labels or [yes_no_answers.positive, yes_no_answers.negative]
        decisions_by_answer = dict(zip(answers, task.labels or YES_NO, strict=True))
        if prompt.messages:
            messages = [{"role": str(message.role), "content": message.content} for message in prompt.messages]
            return _Question(messages, decisions_by_answer)
        text = prompt.inputs
        if not text:
            text = fill_template(task.template or "", prompt.fields or {})
            if options := task.format_options(answers):
                text += f"{options}\nAnswer with the option only."
        return _Question([{"role": "user", "content": text}], decisions_by_answer)

    def _build_timeout_prediction(self, progress: CallProgress) -> LabelPrediction:
        if self._client.get_hold_s(progress) and progress.sent_at is None:
            return LabelPrediction(error=OverloadedError("the endpoint is rate-limited beyond the request's deadline"))
        return LabelPrediction(error=DeadlineExceededError("the endpoint did not reply within the request's deadline"))

    async def _fetch_prediction(self, question: _Question, progress: CallProgress) -> LabelPrediction:
        answers = list(question.decisions_by_answer)
        reply = await self._client.create_completion(question.messages, _build_response_format(answers), progress)
        self._record_reply(reply)
        answer = parse_label(reply.text, answers, reply.is_truncated)
        if answer is None:
            return LabelPrediction(error=_build_error(reply))
        return LabelPrediction(question.decisions_by_answer[answer], _ENDPOINT_MARGIN)

    def _record_reply(self, reply: ProviderReply) -> None:
        """Update the endpoint's `down` state and the provider's model versions from `reply`."""
        if reply.kind in (ReplyKind.BILLING_ERROR, ReplyKind.AUTHENTICATION_ERROR):
            self._down_reason = str(_build_error(reply))
            self._down_until = time.monotonic() + _DOWN_STATE_TTL_S
        elif reply.kind is ReplyKind.COMPLETION:
            self._down_until = 0
            previous_snapshot = self._snapshots.get_snapshot()
            self._snapshots.record_reply(reply.model)
            if self._snapshots.get_snapshot() != previous_snapshot:
                self._model = self._build_model()


def _build_error(reply: ProviderReply) -> ServiceError:
    error_type, description = _ERRORS[reply.kind]
    return error_type(f"{description}: {reply.summary}")


def _build_response_format(answers: list[str]) -> dict[str, Any]:
    properties = {"label": {"type": "string", "enum": answers}}
    schema = {"type": "object", "properties": properties, "required": ["label"], "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}

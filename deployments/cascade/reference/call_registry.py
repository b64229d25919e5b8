"""Shares each call to an endpoint between the requests that need it, so that no prompt is billed twice."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from deployments.cascade.reference.chat_client import CallProgress
from deployments.common.errors import PERMANENT_ITEM_ERROR_CODES, DeadlineExceededError, to_service_error
from deployments.schemas.verification.messages import LabelPrediction

_MAX_IDLE_CALLS = 10_000
_IDLE_TTL_S = 3600
_MAX_ABORTS = 2  # an aborted request may be billed, so its prompt is sent only once more

FetchPrediction = Callable[[CallProgress], Coroutine[Any, Any, LabelPrediction]]


@dataclass
class Call:
    """The work for one prompt, including its retries. It outlives a request that disconnects or times out."""

    key: str
    progress: CallProgress = field(default_factory=CallProgress)
    task: asyncio.Task[None] | None = None  # None once the call has ended
    prediction: LabelPrediction | None = None
    abort_count: int = 0
    is_delivered: bool = False
    expires_at: float = 0

    @property
    def is_final(self) -> bool:
        """Whether a retry gets `prediction` without a new request."""
        if self.prediction is None:
            return False
        error = self.prediction.error
        return error is None or error.code in PERMANENT_ITEM_ERROR_CODES or self.abort_count >= _MAX_ABORTS

    async def wait_for_result(self) -> None:
        """Return when the call ends. Cancelling this wait does not cancel the call."""
        if self.task:
            await asyncio.wait([self.task])

    def deliver_prediction(self, default: LabelPrediction) -> LabelPrediction:
        """Return the prediction, or `default` if there is none yet, and set `is_delivered`.

        Its `call_count` is the number of HTTP requests not yet reported, which is then reset.
        """
        prediction = (self.prediction or default)._replace(call_count=self.progress.request_count)
        self.progress.request_count = 0
        self.is_delivered = self.is_final and not isinstance(prediction.error, DeadlineExceededError)
        return prediction


class CallRegistry:
    """A delivered result is discarded, so that an audit or a second measurement sees a change in the model."""

    def __init__(self) -> None:
        self._active_calls: dict[str, Call] = {}  # running, or with a waiter
        self._idle_calls: dict[str, Call] = {}  # ended and undelivered, oldest first

    def join_call(self, key: str, fetch_prediction: FetchPrediction) -> Call:
        """Add a waiter to the call for `key` and return the call, starting it unless it is running or final.

        Pair each `join_call` with a `leave_call`.
        """
        self._evict_idle_calls()
        call = self._active_calls.get(key) or self._idle_calls.pop(key, None) or Call(key)
        self._active_calls[key] = call
        call.progress.waiter_count += 1
        if call.task is None and not call.is_final:
            call.prediction = None
            call.task = asyncio.create_task(self._run_call(call, fetch_prediction))
        return call

    def leave_call(self, call: Call) -> None:
        """Remove one waiter from `call`. The last one cancels the call, unless an HTTP request is in flight."""
        call.progress.waiter_count -= 1
        if call.task and call.progress.waiter_count == 0 and call.progress.sent_at is None:
            call.task.cancel()
            call.task = None
        self._deactivate_if_idle(call)

    def store_prediction(self, key: str, prediction: LabelPrediction) -> None:
        """Keep a final `prediction` for a later `join_call`, unless `key` already has a call."""
        call = Call(key, prediction=prediction)
        if call.is_final and key not in self._active_calls and key not in self._idle_calls:
            self._store_idle_call(call)

    async def _run_call(self, call: Call, fetch_prediction: FetchPrediction) -> None:
        try:
            call.prediction = await fetch_prediction(call.progress)
        except Exception as error:
            if isinstance(error, DeadlineExceededError):
                call.abort_count += 1
            service_error = to_service_error(error)
            # Copy the error, since its traceback would retain the prompt.
            call.prediction = LabelPrediction(error=type(service_error)(str(service_error)))
        call.task = None
        self._deactivate_if_idle(call)

    def _deactivate_if_idle(self, call: Call) -> None:
        """Deactivate `call` if it has ended and has no waiter. Keep it if it has an undelivered result or count."""
        if call.task or call.progress.waiter_count:
            return
        del self._active_calls[call.key]
        if not call.is_delivered and (call.is_final or call.abort_count or call.progress.request_count):
            self._store_idle_call(call)

    def _store_idle_call(self, call: Call) -> None:
        call.expires_at = time.monotonic() + _IDLE_TTL_S
        self._idle_calls[call.key] = call
        self._evict_idle_calls()

    def _evict_idle_calls(self) -> None:
        while self._idle_calls:
            oldest_call = next(iter(self._idle_calls.values()))
            if len(self._idle_calls) <= _MAX_IDLE_CALLS and oldest_call.expires_at > time.monotonic():
                return
            del self._idle_calls[oldest_call.key]

"""Serializes results and errors as JSON, or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import ExitStack, aclosing, suppress
from typing import Any

import orjson
from fastapi import Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from deployments.common.context import current_request
from deployments.common.errors import ServiceError, to_service_error

ErrorFormatter = Callable[[ServiceError], dict[str, Any]]  # returns the error body of one protocol
_OPENAI_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ERROR_EVENT_GRACE_S = 1  # time after the deadline in which a stream can send its error event


def format_native_error(error: ServiceError) -> dict[str, Any]:
    return {"error": str(error), "code": error.code, **error.response_fields}


def format_openai_error(error: ServiceError) -> dict[str, Any]:
    default_type = "invalid_request_error" if error.status < 500 else "server_error"
    error_type = _OPENAI_ERROR_TYPES.get(error.status, default_type)
    return {"error": {"message": str(error), "type": error_type, "param": None, "code": error.code}}


def build_json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode_json(content), status, headers, "application/json")


class EventStreamResponse(StreamingResponse):
    """Sends server-sent events, and closes `cleanup` when the stream ends."""

    def __init__(
        self,
        first_event: Any,
        remaining_events: AsyncGenerator[Any, Any],
        format_error: ErrorFormatter,
        cleanup: ExitStack,
    ) -> None:
        context = current_request.get()
        headers = {"cache-control": "no-cache", **context.response_headers}
        super().__init__(_encode_events(first_event, remaining_events, format_error), 200, headers, "text/event-stream")
        self._deadline = context.deadline + _ERROR_EVENT_GRACE_S
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Release the admission slot at the deadline, even if the client stops reading.
        with self._cleanup, suppress(TimeoutError):
            async with asyncio.timeout(self._deadline - time.monotonic()):
                await super().__call__(scope, receive, send)


async def _encode_events(
    first_event: Any, remaining_events: AsyncGenerator[Any, Any], format_error: ErrorFormatter
) -> AsyncIterator[bytes]:
    """Yield each event in the SSE format, and then `[DONE]`. An exception ends the stream with an error event."""
    async with aclosing(remaining_events):
        try:
            yield _encode_event(first_event)
            async for event in remaining_events:
                yield _encode_event(event)
            yield b"data: [DONE]\n\n"
        except Exception as error:
            yield _encode_event(format_error(to_service_error(error)))


def _encode_event(event: Any) -> bytes:
    return b"data: %s\n\n" % _encode_json(event)


def _encode_json(content: Any) -> bytes:
    """Serialize with orjson, which reads numpy arrays directly. FastAPI's encoder creates an object per number."""
    return orjson.dumps(content, lambda model: model.model_dump(), orjson.OPT_SERIALIZE_NUMPY)

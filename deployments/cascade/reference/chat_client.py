"""Sends chat completion requests to an OpenAI-compatible endpoint, with retries and a concurrency limit."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import httpx
from tenacity import AsyncRetrying, RetryCallState, retry_if_result, wait_exponential, wait_random

from deployments.cascade.reference.provider_reply import ProviderReply, ReplyKind, classify_response
from deployments.common.errors import DeadlineExceededError
from deployments.config.models.verifier import EndpointConfig
from deployments.schemas.verification.fingerprint import hash_json

ABORT_TIMEOUT_FACTOR = 5  # a request stays open for this many times `timeout_s`, since its reply is billed anyway
_BACKOFF: Callable[[RetryCallState], float] = wait_exponential(multiplier=0.25, max=4) + wait_random(0, 0.1)
_MAX_HOLD_S = 60  # Azure sends `Retry-After: 86400` for per-minute limits
_MAX_RESPONSE_BYTES = 4 * 2**20
_MAX_REJECTED_FIELDS = 4096
_MAX_ATTEMPTS = {  # by the kind of failure; other kinds are not retried
    ReplyKind.RATE_LIMITED: 6,
    ReplyKind.SERVER_ERROR: 6,
    ReplyKind.INVALID_REQUEST: 2,
    ReplyKind.FIELD_REJECTED: 3,  # `temperature` and `response_format` may each be rejected
}
_UNSENT_REQUEST_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


@dataclass
class CallProgress:
    """The state of one call, which `ChatClient` shares with the requests that wait for it."""

    request_count: int = 0  # HTTP requests that were sent and not yet reported
    sent_at: float | None = None  # the monotonic time of the request in flight, if any
    waiter_count: int = 0  # at 0, a failed request is not retried
    hold_until: float = 0  # a `Retry-After` that delays only this call


class ChatClient:
    def __init__(self, config: EndpointConfig, observe: Callable[[int, float], None]) -> None:
        self._config = config
        self._observe = observe
        base_url = httpx.URL(str(config.endpoint))
        base_path = base_url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.url = base_url.copy_with(path=f"{base_path}/chat/completions")
        self._ssl_context = httpx.create_ssl_context()
        # httpx scans its whole connection pool for each request, so each slot has a client with one connection.
        self._idle_clients: list[httpx.AsyncClient] = []
        self._slots = asyncio.Semaphore(config.concurrency)
        self._hold_until = 0.0  # a `Retry-After` delays every call
        self._rejected_fields: dict[str, None] = {}  # an ordered set of `_get_field_key` values

    def get_hold_s(self, progress: CallProgress) -> float:
        """Return the seconds for which a `Retry-After` still delays this call."""
        return max(max(self._hold_until, progress.hold_until) - time.monotonic(), 0)

    async def create_completion(
        self, messages: list[dict[str, str]], response_format: dict[str, Any], progress: CallProgress
    ) -> ProviderReply:
        """Return the last attempt's reply. Raise `DeadlineExceededError` on an abort, which may be billed."""
        failure_counts: Counter[ReplyKind] = Counter()

        def should_retry(reply: ProviderReply) -> bool:
            failure_counts[reply.kind] += 1
            return progress.waiter_count > 0 and failure_counts[reply.kind] < _MAX_ATTEMPTS.get(reply.kind, 1)

        retrying = AsyncRetrying(retry=retry_if_result(should_retry), wait=_compute_backoff)
        async with self._slots:
            return await retrying(self._attempt_completion, messages, response_format, progress)

    async def _attempt_completion(
        self, messages: list[dict[str, str]], response_format: dict[str, Any], progress: CallProgress
    ) -> ProviderReply:
        """Wait out any `Retry-After`, and send one request. Record a rejected field, so that retries omit it."""
        api_key = os.environ.get(self._config.api_key_env or "", "").strip()
        if self._config.api_key_env and not (api_key and api_key.isascii() and api_key.isprintable()):
            summary = f"{self._config.api_key_env} is not set to a valid key in the environment of the cluster's nodes"
            return ProviderReply(ReplyKind.AUTHENTICATION_ERROR, 401, summary)
        while hold_s := self.get_hold_s(progress):  # noqa: ASYNC110  # another reply may extend the hold
            await asyncio.sleep(hold_s)

        body = self._build_body(messages, response_format)
        reply = await self._send_request(body, api_key, [message["content"] for message in messages], progress)
        if reply.kind in (ReplyKind.RATE_LIMITED, ReplyKind.SERVER_ERROR):
            self._apply_retry_after(reply.retry_after_s, progress)
        if reply.rejected_field:
            if reply.rejected_field not in body or reply.rejected_field in self._config.extra_body:
                return replace(reply, kind=ReplyKind.INVALID_REQUEST)  # the field is not ours to drop
            self._rejected_fields[_get_field_key(reply.rejected_field, body[reply.rejected_field])] = None
            if len(self._rejected_fields) > _MAX_REJECTED_FIELDS:
                del self._rejected_fields[next(iter(self._rejected_fields))]
        return reply

    def _apply_retry_after(self, retry_after_s: float, progress: CallProgress) -> None:
        """Delay every call by `retry_after_s` or, if that exceeds _MAX_HOLD_S, only this call by _MAX_HOLD_S."""
        if retry_after_s <= _MAX_HOLD_S:
            self._hold_until = max(self._hold_until, time.monotonic() + retry_after_s)
        else:  # the cause may be this prompt's size, so its retries must not keep delaying the other calls
            progress.hold_until = time.monotonic() + _MAX_HOLD_S

    def _build_body(self, messages: list[dict[str, str]], response_format: dict[str, Any]) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self._config.model, "messages": messages}
        for field, value in {"temperature": 0, "response_format": response_format}.items():
            if not self._rejected_fields or _get_field_key(field, value) not in self._rejected_fields:
                body[field] = value
        body.update(self._config.extra_body)
        return {field: value for field, value in body.items() if value is not None}

    async def _send_request(
        self, body: dict[str, Any], api_key: str, prompt_texts: list[str], progress: CallProgress
    ) -> ProviderReply:
        """POST `body` once, and update `progress`. A transport error is a 503 reply; a timeout raises."""
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        abort_timeout_s = ABORT_TIMEOUT_FACTOR * self._config.timeout_s
        client = self._idle_clients.pop() if self._idle_clients else self._create_http_client()
        start_time = time.monotonic()
        progress.sent_at = start_time
        progress.request_count += 1
        try:
            async with asyncio.timeout(abort_timeout_s):
                async with client.stream("POST", self.url, json=body, headers=headers) as response:
                    content = await _read_content(response)
            reply = classify_response(response.status_code, response.headers, content, [api_key, *prompt_texts])
        except TimeoutError:
            self._observe(504, abort_timeout_s)
            raise DeadlineExceededError(
                f"the endpoint did not reply within {ABORT_TIMEOUT_FACTOR} times timeout_s={self._config.timeout_s:g}"
            ) from None
        except httpx.HTTPError as error:
            if isinstance(error, _UNSENT_REQUEST_ERRORS):
                progress.request_count -= 1
            reply = ProviderReply(ReplyKind.SERVER_ERROR, 503, f"no response ({type(error).__name__})")
        finally:
            progress.sent_at = None
            self._idle_clients.append(client)
        self._observe(reply.status, time.monotonic() - start_time)
        return reply

    def _create_http_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(verify=self._ssl_context, timeout=httpx.Timeout(None, connect=self._config.timeout_s))


def _get_field_key(field: str, value: Any) -> str:
    """Hash a request field with its value, so that the rejection of one task's schema affects no other task."""
    return hash_json([field, value])


def _compute_backoff(retry_state: RetryCallState) -> float:
    reply = retry_state.outcome and retry_state.outcome.result()
    if reply and reply.kind is ReplyKind.FIELD_REJECTED:
        return 0
    return _BACKOFF(retry_state)


async def _read_content(response: httpx.Response) -> bytes:
    """Return the response body, truncated after the chunk that exceeds _MAX_RESPONSE_BYTES."""
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > _MAX_RESPONSE_BYTES:
            break
    return bytes(content)

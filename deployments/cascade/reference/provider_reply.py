"""Classifies an HTTP response from an OpenAI-compatible provider. It does no I/O.

A provider's error message may quote the prompt or the API key. It is searched for phrases and never returned.
"""

import math
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

import orjson

_MAX_MESSAGE_LENGTH = 4000
_MIN_REDACTED_LENGTH = 8  # removing a shorter text would corrupt the provider's own words
_IDENTIFIER = re.compile(r"[\w.\[\]]{1,48}", re.ASCII)
_RETRYABLE_STATUSES = (408, 409, 498)  # and every 5xx; 498 is Groq's "no capacity"

_BILLING_PHRASES = (
    "insufficient_quota",
    "billing_hard_limit",
    "billing_not_active",
    "billing_error",
    "blocked_api_access",
    "credit balance",
    "insufficient credits",
    "api usage limits",
    "key limit exceeded",
    "limit: 0,",
)
_AUTHENTICATION_PHRASES = ("invalid_api_key", "api key not valid", "valid api key", "api key expired")
_TOO_LONG_PHRASES = (
    "context_length",
    "context length",
    "context_size",
    "context size",
    "context_window",
    "context window",
    "maximum model length",
    "input token count",
    "string_above_max_length",
    "reduce the length",
    "at least 1, got -",  # vLLM derives a negative `max_tokens` from a long prompt
    "too long",
)
_MODERATION_PHRASES = (
    "invalid_prompt",
    "content_filter",
    "content filter",
    "content_policy",
    "content management policy",
    "data_inspection_failed",
    "input was flagged",
    "prompt was flagged",
    "moderation",
)
_REJECTION_PHRASES = (
    "support",
    "deprecated",
    "invalid",
    "unknown",
    "unrecognized",
    "unavailable",
    "not allowed",
    "not permitted",
    "not enabled",
    "must be",
    "too many",
    "too large",
    "failed to",
)
_FIELD_SPELLINGS = {
    "temperature": ("temperature",),
    "response_format": ("response_format", "response format", "schema", "json mode", "structured output", "grammar"),
}
_REFUSAL_FINISH_REASONS = ("content_filter", "refusal", "safety", "prohibited", "blocklist", "recitation", "spii")


class ReplyKind(Enum):
    COMPLETION = auto()
    PROMPT_REFUSED = auto()
    PROMPT_TOO_LONG = auto()
    FIELD_REJECTED = auto()  # the error names `rejected_field`
    INVALID_REQUEST = auto()  # a 400 or a 422 with no recognized cause
    RATE_LIMITED = auto()
    SERVER_ERROR = auto()
    BILLING_ERROR = auto()
    AUTHENTICATION_ERROR = auto()
    NOT_FOUND = auto()
    UNEXPECTED_RESPONSE = auto()


@dataclass(frozen=True)
class ProviderReply:
    kind: ReplyKind
    status: int  # for an error inside a 200, the error's own status
    summary: str  # the status with the sanitized `code`, `param` or `finish_reason`; safe to log
    text: str = ""
    is_truncated: bool = False
    model: str = ""
    rejected_field: str | None = None
    retry_after_s: float = 0


def classify_response(
    status: int, headers: Mapping[str, str], content: bytes, private_texts: Sequence[str] = ()
) -> ProviderReply:
    """Classify an HTTP response as a completion or a kind of error.

    `headers` has lower-case keys. `private_texts` are the prompt and the API key, which an error may quote.
    """
    try:
        body = _get_object(orjson.loads(content))
    except orjson.JSONDecodeError:
        body = {"message": content.decode(errors="replace")}
    private_texts = [text for text in private_texts if len(text) >= _MIN_REDACTED_LENGTH]
    choice = _get_object(body.get("choices"))
    error = body.get("error") or choice.get("error")
    if 200 <= status < 300:
        if not error and choice.get("finish_reason") != "error":
            return _classify_completion(status, choice, _get_string(body.get("model")), private_texts)
        status = _get_embedded_status(_get_object(error))
    error_object = {"message": error} if isinstance(error, str) else _get_object(error) or body
    reply = _classify_error(status, error_object, private_texts)
    return replace(reply, retry_after_s=_parse_retry_after(headers, error_object))


def _classify_completion(status: int, choice: dict[str, Any], model: str, private_texts: list[str]) -> ProviderReply:
    message = _get_object(choice.get("message"))
    finish_reason = _get_string(choice.get("finish_reason")).partition(":")[0].lower()
    summary = _summarize_response(status, {"finish_reason": finish_reason}, private_texts)
    if finish_reason.startswith(_REFUSAL_FINISH_REASONS) or message.get("refusal"):
        return ProviderReply(ReplyKind.PROMPT_REFUSED, status, summary, model=model)
    if not message and not finish_reason:
        return ProviderReply(ReplyKind.UNEXPECTED_RESPONSE, status, summary)
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(_get_string(_get_object(part).get("text")) for part in content)
    return ProviderReply(ReplyKind.COMPLETION, status, summary, _get_string(content), finish_reason == "length", model)


def _classify_error(status: int, error: dict[str, Any], private_texts: list[str]) -> ProviderReply:
    code = _get_string(error.get("code")) or _get_string(error.get("type")) or _get_string(error.get("status"))
    param = _get_string(error.get("param"))
    summary = _summarize_response(status, {"code": code, "param": param}, private_texts)
    message = _extract_message(error, private_texts)
    if code == "json_validate_failed":  # the model ran, and Groq withheld output that broke the schema
        return ProviderReply(ReplyKind.COMPLETION, status, summary)
    kind = _get_error_kind(status, f"{code} {_get_string(error.get('type'))} {message}".lower())
    if kind is ReplyKind.PROMPT_TOO_LONG and param.startswith("response_format"):
        kind = ReplyKind.INVALID_REQUEST  # the schema is too long, not the prompt
    rejected_field = _find_rejected_field(param, message) if kind is ReplyKind.INVALID_REQUEST else None
    if rejected_field:
        return ProviderReply(ReplyKind.FIELD_REJECTED, status, summary, rejected_field=rejected_field)
    return ProviderReply(kind, status, summary)


def _get_error_kind(status: int, description: str) -> ReplyKind:
    if status >= 500 or status in _RETRYABLE_STATUSES:
        return ReplyKind.SERVER_ERROR
    if status == 402 or _contains_any(description, _BILLING_PHRASES):
        return ReplyKind.BILLING_ERROR
    if status == 413 or "request too large" in description:  # as a 429, one prompt exceeds the per-minute limit
        return ReplyKind.PROMPT_TOO_LONG
    if status == 429:
        return ReplyKind.RATE_LIMITED
    if status in (400, 403, 422) and _contains_any(description, _MODERATION_PHRASES):
        return ReplyKind.PROMPT_REFUSED
    if status in (401, 403) or _contains_any(description, _AUTHENTICATION_PHRASES):
        return ReplyKind.AUTHENTICATION_ERROR
    if status in (400, 422):
        return ReplyKind.PROMPT_TOO_LONG if _contains_any(description, _TOO_LONG_PHRASES) else ReplyKind.INVALID_REQUEST
    return ReplyKind.NOT_FOUND if status == 404 else ReplyKind.UNEXPECTED_RESPONSE


def _find_rejected_field(param: str, message: str) -> str | None:
    """Return the request field that an error rejects, or None. Anthropic and Gemini name it only in `message`."""
    for field in _FIELD_SPELLINGS:
        if param.startswith(field):
            return field
    if _contains_any(message, _REJECTION_PHRASES):
        for field, spellings in _FIELD_SPELLINGS.items():
            if _contains_any(message, spellings):
                return field
    return None


def _extract_message(error: dict[str, Any], private_texts: list[str]) -> str:
    """Return the error's text in lower case, without quotations of the prompt, which could match any phrase."""
    validation_error = _get_object(error.get("detail"))  # FastAPI's layout
    parts = [
        error.get("message"),
        error.get("detail"),
        _get_object(error.get("metadata")).get("raw"),  # OpenRouter's copy of the upstream error
        validation_error.get("msg"),
        str(validation_error.get("loc", "")),
    ]
    message = " ".join(map(_get_string, parts))
    for text in private_texts:
        for quotation in (text, orjson.dumps(text).decode()[1:-1], repr(text)[1:-1]):
            message = message.replace(quotation, " ")
    return message[:_MAX_MESSAGE_LENGTH].lower()


def _get_embedded_status(error: dict[str, Any]) -> int:
    """Return the HTTP status of an error inside a 2xx response, or 502 if it names none."""
    code = str(error.get("code"))
    return int(code) if re.fullmatch(r"[45][0-9][0-9]", code) else 502


def _summarize_response(status: int, fields: dict[str, str], private_texts: list[str]) -> str:
    """Return a loggable summary: `status`, and those `fields` that are short identifiers with no private text."""
    safe_fields = [
        f"{name}={value}"
        for name, value in fields.items()
        if _IDENTIFIER.fullmatch(value) and not _contains_any(value, private_texts)
    ]
    return f"HTTP {status} ({', '.join(safe_fields)})" if safe_fields else f"HTTP {status}"


def _parse_retry_after(headers: Mapping[str, str], error: dict[str, Any]) -> float:
    """Return the seconds in `retry-after-ms`, in `retry-after` (a number or a date) or in Gemini's `retryDelay`."""
    candidates = [(headers.get("retry-after-ms", ""), 0.001), (headers.get("retry-after", ""), 1)]
    if isinstance(error.get("details"), list):
        delays = [_get_string(_get_object(detail).get("retryDelay")) for detail in error["details"]]
        candidates += [(delay.removesuffix("s"), 1) for delay in delays]
    for raw_value, unit_s in candidates:
        with suppress(ValueError):
            if math.isfinite(float(raw_value)):
                return max(float(raw_value) * unit_s, 0)
        with suppress(ValueError, OverflowError):
            return max(parsedate_to_datetime(raw_value).timestamp() - time.time(), 0)
    return 0


def _contains_any(text: str, phrases: Sequence[str]) -> bool:
    return any(phrase in text for phrase in phrases)


def _get_object(value: Any) -> dict[str, Any]:
    """Return `value` if it is a dict, or the first element of an array (as Gemini wraps errors), or else {}."""
    if isinstance(value, list) and value:
        value = value[0]
    return value if isinstance(value, dict) else {}


def _get_string(value: Any) -> str:
    return value if isinstance(value, str) else ""

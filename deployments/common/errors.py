"""The errors of requests and of start-up. A message names the cause and never quotes a prompt."""

import logging
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, Self


class ServiceError(Exception):
    """A failed request. `status` and `code` are those of the HTTP response."""

    status = 500
    code = "model_error"
    model: str | None = None  # the metrics label, if the router rejects the request before calling the model
    response_fields: Mapping[str, Any] = {}  # added to the error body of our own routes

    def add_item_index(self, index: int, item_count: int) -> Self:
        """Return a new error with `index` prefixed to the message, or this error itself if `item_count` is 1."""
        return type(self)(f"items.{index}: {self}") if item_count > 1 else self


class BadRequestError(ServiceError):
    status = 400
    code = "invalid_request"


class UnauthorizedError(ServiceError):
    status = 401
    code = "invalid_api_key"


class ForbiddenError(ServiceError):
    status = 403
    code = "admin_key_required"


class NotFoundError(BadRequestError):
    status = 404
    code = "not_found"


class RequestTooLargeError(BadRequestError):
    status = 413
    code = "too_large"


class UnsupportedEncodingError(BadRequestError):
    status = 415
    code = "unsupported_encoding"


class ContextLengthError(BadRequestError):
    code = "context_length_exceeded"


class UnencodableTextError(BadRequestError):
    """The model's tokenizer maps most of the text to its unknown token."""

    code = "unencodable_text"


class OverloadedError(ServiceError):
    status = 429
    code = "overloaded"


class UnavailableError(ServiceError):
    status = 503
    code = "model_unavailable"


class PromptRefusedError(UnavailableError):
    """The provider of the reference model refused this prompt, for example in moderation."""

    code = "prompt_refused"


class NoLabelError(UnavailableError):
    """The reference model replied to this prompt with text that is not one of the task's labels."""

    code = "no_label"


class BillingError(UnavailableError):
    """The provider's account has no quota left, so a retry cannot succeed."""

    code = "insufficient_quota"


class StaleReplicaError(UnavailableError):
    """During a deploy, a replica of the old config got a request that requires the new config."""


class DeadlineExceededError(ServiceError):
    status = 504
    code = "deadline_exceeded"


# These errors are the reference model's final outcome for one prompt. A retry gives the same error.
PERMANENT_ITEM_ERROR_CODES = frozenset(
    error_type.code
    for error_type in (BadRequestError, ContextLengthError, UnencodableTextError, PromptRefusedError, NoLabelError)
)


class SetupError(Exception):
    """A config, checkpoint or file that cannot be used."""


class MissingFilesError(SetupError):
    """A model's directory or repository is missing or inaccessible."""


class HubOutageError(MissingFilesError):
    """A download failed with a transient error."""


class UnsupportedCheckpointError(SetupError):
    """A checkpoint that the configured model kind cannot serve."""


class GpuUnusableError(SetupError):
    """A model cannot run on the GPU that was reserved for it, but could on the CPU."""


def format_validation_errors(errors: Sequence[Any]) -> str:
    """Format the first three pydantic errors as one line of `key: reason`, without the invalid values."""
    lines = []
    for error in errors[:3]:
        key = ".".join(str(part) for part in error["loc"] if not str(part).startswith("as "))  # omit union tags
        is_unknown_key = error["type"] == "extra_forbidden"
        reason = "unknown or unsupported key" if is_unknown_key else error["msg"].removeprefix("Value error, ")
        lines.append(f"{key[:200]}: {reason}" if key else reason)
    return "; ".join(lines)


def log_redacted_error(summary: str, error: BaseException) -> None:
    """Log `summary` with the error's type and traceback. Omit its message, which may contain prompt text."""
    logging.getLogger("ray.serve").error(
        "%s with %s at\n%s", summary, type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )


def to_service_error(error: Exception) -> ServiceError:
    """Return `error` if it is a ServiceError. Otherwise log its traceback, and return a generic ServiceError."""
    if isinstance(error, ServiceError):
        return error
    log_redacted_error("A request failed", error)
    return ServiceError("the request failed unexpectedly; see the service's log for the traceback")

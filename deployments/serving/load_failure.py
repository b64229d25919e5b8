"""Carries a replica's load failure to the router. Serve passes on a constructor's exception only as traceback text."""

from contextlib import suppress
from typing import Self

from pydantic import BaseModel, ValidationError

from deployments.common.errors import ServiceError, SetupError

_MARKER = "appellate.load_failure="
_MAX_CAUSE_LENGTH = 600


class LoadFailure(BaseModel):
    model: str
    cause: str

    @classmethod
    def from_exception(cls, model: str, error: Exception) -> Self:
        cause = str(error) if isinstance(error, SetupError | ServiceError) else repr(error)
        return cls(model=model, cause=" ".join(cause.split())[:_MAX_CAUSE_LENGTH])

    def encode(self) -> str:
        """Return this failure as one line of prefixed JSON, for the message of the replica constructor's exception."""
        return _MARKER + self.model_dump_json()

    @classmethod
    def decode(cls, status_message: str) -> Self | None:
        """Return the last failure that `encode` wrote into a deployment's status message, or None."""
        for line in reversed(status_message.split("\n")):
            if _MARKER in line:
                with suppress(ValidationError):
                    return cls.model_validate_json(line.partition(_MARKER)[2])
        return None

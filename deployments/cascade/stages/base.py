"""The interface of a stand-in stage."""

from typing import NamedTuple, Protocol

from deployments.cascade.audit.snapshot import LedgerSnapshot
from deployments.schemas.verification.certificate import Certificate
from deployments.schemas.verification.messages import Decision, Prompt, Reason


class StageInput(NamedTuple):
    prompt: Prompt
    certificate: Certificate | None
    stage_name: str
    thresholds: dict[Decision, float]


class StageResult(NamedTuple):
    """One stage's output for one prompt. `decision` and `margin` are None if the stage could not run."""

    decision: Decision | None = None
    margin: float | None = None
    reason: Reason | None = None  # why this stage may not serve the prompt, whatever the margin is


class Stage(Protocol):
    async def predict(self, inputs: list[StageInput], snapshot: LedgerSnapshot) -> list[StageResult]:
        """Return one result per input. Raise only Overloaded or DeadlineExceeded, which fail the whole request."""

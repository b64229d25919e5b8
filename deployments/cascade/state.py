"""The state of one prompt on its way through the cascade."""

import math
import uuid
from functools import cached_property
from typing import Any

from deployments.cascade.audit.snapshot import LedgerSnapshot
from deployments.cascade.policy import ResolvedPolicy
from deployments.cascade.stages.base import StageInput, StageResult
from deployments.cascade.tasks import hash_prompt
from deployments.schemas.verification.messages import QUANTIZED, Decision, LabelPrediction, Prompt, Reason, Verdict

_NOTES: dict[Reason | None, str] = {
    None: "The margin clears the certified threshold, so the stand-in's decision was served.",
    "below_threshold": "The reference decided: the certificate does not cover this margin.",
    "novel_input": "The reference decided: the text is unlike the rows that the stand-in was calibrated on.",
    "no_certificate": "The reference decided: no certificate covers this task, form of prompt and alpha.",
    "stale_certificate": "The reference decided: the certificate is not for the models or template in use.",
    "drift": "The reference decided: the audit found that the certificate no longer holds for this class.",
    "overruled": "The reference decided: an audit found that it disagrees with the stand-in on this very prompt.",
    "audit_unavailable": "The reference decided: served decisions cannot be audited at present.",
    "non_finite": "The reference decided: the stand-in gave no finite margin.",
    "stand_in_unavailable": "The reference decided: the stand-in could not answer.",
}


class CascadeState:
    def __init__(self, item_index: int, prompt: Prompt, policy: ResolvedPolicy) -> None:
        self.item_index = item_index
        self.prompt = prompt
        self.policy = policy
        self.pending_stages = policy.stages
        # Why the prompt escalates to the reference; None once a stage's decision may be served.
        self.reason: Reason | None = policy.blocking_reason or "below_threshold"
        # These four describe the last stage that ran.
        self.stage_name: str | None = None
        self.decision: Decision | None = None
        self.margin: float | None = None
        self.threshold: float | None = None
        self.reference_prediction = LabelPrediction()

    @cached_property
    def prompt_hash(self) -> str:
        return hash_prompt(self.prompt)

    def get_next_input(self) -> StageInput:
        """Return the input for the first of `pending_stages`."""
        stage = self.pending_stages[0]
        return StageInput(self.prompt, self.policy.certificate, stage.name, stage.thresholds)

    def apply_stage_result(self, result: StageResult, snapshot: LedgerSnapshot) -> None:
        """Apply the first pending stage's `result`: set `reason` (None to serve) and the remaining `pending_stages`.

        Only a small margin or a novel text goes on, since the later stages were certified on no other traffic.
        """
        stage = self.pending_stages[0]
        later_stages = self.pending_stages[1:]
        self.pending_stages = ()
        self.stage_name = stage.name
        self.decision = result.decision
        self.margin = result.margin
        self.threshold = None
        certificate = self.policy.certificate
        if result.decision is None or result.margin is None:
            self.reason = result.reason
            return
        self.reason = self.policy.blocking_reason or result.reason
        if self.reason == "novel_input":
            self.pending_stages = tuple(later for later in later_stages if later.name != QUANTIZED)
        if self.reason or certificate is None:
            return
        self.threshold = stage.thresholds.get(result.decision)
        clears_threshold = self.threshold is not None and result.margin >= self.threshold
        if later_stages and not clears_threshold:
            self.reason = "below_threshold"
            self.pending_stages = later_stages
        elif snapshot.stops_decision(certificate, result.decision):
            self.reason = "drift"
        elif not clears_threshold:
            self.reason = "below_threshold"
        elif snapshot.is_overruled(certificate, self.prompt_hash):
            self.reason = "overruled"

    def build_verdict(self) -> Verdict:
        is_escalated = self.reason is not None
        decision = self.reference_prediction.decision if is_escalated else self.decision
        deciding_margin = self.reference_prediction.margin if is_escalated else self.margin
        is_quantized = self.stage_name == QUANTIZED
        return {
            "decision": decision,
            # The sigmoid of the logit margin, in a form that cannot overflow.
            "confidence": (1 + math.tanh((deciding_margin or 0) / 2)) / 2,
            "margin": self.margin,
            "threshold": self.threshold,
            "alpha": self.policy.alpha,
            "escalate": is_escalated,
            "served_by": "reference" if is_escalated else "quantized" if is_quantized else "learned",
            "note": _NOTES[self.reason],
            "quantized_decision": self.decision if is_quantized else None,
            "reason": self.reason,
            "task": self.prompt.task,
            "certificate_id": self.policy.certificate.id if self.policy.certificate else None,
            "stand_in": self.stage_name,
            "stand_in_decision": self.decision,
        }

    def build_log_entry(self) -> dict[str, Any]:
        """Return this item's fields for the decision log. `entry_id` must stay last: the log finds it by position."""
        return {
            "item": self.item_index,
            **{key: value for key, value in self.build_verdict().items() if key != "note"},
            "reference_decision": self.reference_prediction.decision,
            "prompt_hash": self.prompt_hash,
            "entry_id": uuid.uuid4().hex,
        }

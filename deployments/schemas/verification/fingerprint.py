"""Fingerprints: everything that could change a margin, in a form that can be stored and compared."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, Field

from deployments.schemas.verification.snapshots import find_new_snapshots
from deployments.schemas.verification.task import TaskDefinition

PROBE_TOLERANCE = 0.02  # in logits
W7A8_PROBE_TOLERANCE = 0.35  # each kind of CPU rounds some activations the other way
ANY_TASK = ""  # the key of the task-independent fingerprint, from which `bind_task` derives a task's


def hash_json(content: Any) -> str:
    """Return the SHA-256 hex digest of `content` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class ModelFingerprint(BaseModel):
    """One model, as it is loaded for one task."""

    weights: str
    tokenizer: str
    quantization: str
    dtype: str
    template: str
    answer_ids: list[int]
    probes: list[float]  # signed margins of synthetic prompts, which detect a change of kernels
    # These two are omitted from dumps when None, so that the ids of stored certificates do not change.
    endpoint: str | None = Field(None, exclude_if=lambda value: value is None)  # a hash of the URL
    snapshot: str | None = Field(None, exclude_if=lambda value: value is None)  # see `snapshots.py`

    def get_exact_fields(self) -> dict[str, Any]:
        """Return the fields that are compared for equality: all except `probes`, `endpoint` and `snapshot`."""
        return self.model_dump(exclude={"probes", "endpoint", "snapshot"})

    def bind_task(self, task: TaskDefinition) -> "ModelFingerprint":
        """Return a copy whose `template` hash also covers the definition of `task`."""
        return self.model_copy(update={"template": hash_json([self.template, task.template, task.chat, task.labels])})

    def describe_change(self, other: "ModelFingerprint") -> str | None:
        """Describe what changed from this fingerprint to `other`, or return None if the model is unchanged.

        The logit margins on the fixed test prompts (`probes`) may differ within a tolerance. A provider's model version
        (`snapshot`) is a change only if this fingerprint does not list it.
        """
        changed_keys = [key for key, value in self.get_exact_fields().items() if value != getattr(other, key)]
        if self.endpoint and other.endpoint and self.endpoint != other.endpoint:
            changed_keys.append("endpoint")
        if changed_keys:
            return " and ".join(changed_keys)
        if self.snapshot and other.snapshot and find_new_snapshots(self.snapshot, other.snapshot):
            return f"snapshot (from {self.snapshot} to {other.snapshot})"
        deltas = [abs(baseline - current) for baseline, current in zip(self.probes, other.probes, strict=False)]
        tolerance = W7A8_PROBE_TOLERANCE if self.quantization == "w7a8" else PROBE_TOLERANCE
        # `not all(<=)` also treats a NaN delta as a change, which `any(>)` would not.
        if len(self.probes) != len(other.probes) or not all(delta <= tolerance for delta in deltas):
            return f"probe margins (by up to {max(deltas, default=0):.3f})"
        return None


class Fingerprint(BaseModel):
    stand_in: ModelFingerprint | None = None  # None if the chain has no quantized stage
    reference: ModelFingerprint

    def get_exact_fields(self) -> list[dict[str, Any] | None]:
        """Return, for the stand-in model and then the reference model, the fields that are compared for equality."""
        return [self.stand_in.get_exact_fields() if self.stand_in else None, self.reference.get_exact_fields()]

    def describe_change(self, stand_in: ModelFingerprint | None, reference: ModelFingerprint | None) -> str | None:
        """Describe the first running model that differs from this fingerprint, or return None if none does.

        A model is skipped if its argument or its stored fingerprint is None.
        """
        pairs = [("stand-in", self.stand_in, stand_in), ("reference", self.reference, reference)]
        for role, baseline, current in pairs:
            change = baseline.describe_change(current) if baseline and current else None
            if change:
                return f"the {role}'s {change} changed"
        return None


class LoadedModel(BaseModel):
    """A running stand-in or reference."""

    source: str  # the checkpoint that its config named
    fingerprints: dict[str, ModelFingerprint]  # by task

"""A calibration's inputs: the models that answered, and the rows in their fixed random order."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from deployments.cascade.stats.overlap import compute_sketch
from deployments.schemas.verification.fingerprint import Fingerprint, hash_json
from deployments.schemas.verification.messages import ENDPOINT, QUANTIZED, Decision
from deployments.schemas.verification.task import TaskDefinition

DELTA = 0.10
ALPHAS = (0.01, 0.05, 0.10)


class Run(BaseModel):
    """The task, the models and their measured costs. It is stored as run.json."""

    task: str
    answer_tokens: dict[Decision, str] | None
    labels: list[str] | None = None
    definition: TaskDefinition | None = None  # of a task that is in no config
    audit_rate: float
    fingerprint: Fingerprint
    models: dict[str, dict[str, Any]]  # by role
    seconds_per_row: dict[str, float]  # by role, and by learned stage
    precomputed_answer_count: int = Field(0, alias="rows_bought")  # rows whose answers came with the input
    group_column: str | None = None
    prompt_forms: list[str] | None = None

    @property
    def fingerprint_hash(self) -> str:
        """A hash that each record carries, so that records from other models cannot claim this fingerprint."""
        return hash_json(self.fingerprint.model_dump())[:16]

    @property
    def has_endpoint(self) -> bool:
        return self.models["reference"].get("device") == ENDPOINT

    def get_stage_seconds(self, stage: str) -> float:
        """Return the stage's measured time per row."""
        return self.seconds_per_row["stand_in" if stage == QUANTIZED else stage]


@dataclass(frozen=True)
class Sample:
    """A deterministic random order of the calibration rows."""

    order: list[int]  # of the rows that count, which with groups is one row from each
    metadata: dict[str, Any]  # for the certificate's `calibration`

    @classmethod
    def from_rows(cls, keys: list[Any], names: list[str], groups: list[str], group_column: str | None) -> "Sample":
        """Return a shuffled order of rows that are sorted by key, with one row per group if `group_column` is set.

        The seed is a hash of `keys`, so a caller cannot choose it. `names` identify the rows in the overlap sketch.
        """
        rows_digest = hash_json(keys)
        seed = int(rows_digest[:13], 16)
        order = np.random.default_rng(seed).permutation(len(keys)).tolist()
        if group_column:
            first_indices: dict[str, int] = {}
            for index in order:
                first_indices.setdefault(groups[index], index)
            # Large groups tend to come first in that order, so shuffle again to keep the first rows representative.
            selected_indices = list(first_indices.values())
            order = [
                selected_indices[index] for index in np.random.default_rng([seed, 1]).permutation(len(selected_indices))
            ]
        metadata = {
            "delta": DELTA,
            "seed": seed,
            "rows": len(order),
            "rows_recorded": len(keys),
            "rows_digest": rows_digest,
            "rows_sketch": compute_sketch(names),
            "group_column": group_column,
            "guarantee_over": "groups" if group_column else "rows",
        }
        return cls(order, metadata)


def select_primary_alpha(alphas: Iterable[float]) -> float:
    """Return the alpha nearest to 0.05, which is the one that the verdict reports."""
    return min(alphas, key=lambda alpha: abs(alpha - 0.05))

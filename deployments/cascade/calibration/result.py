"""The result of either calibration procedure, and the certificate that records it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from deployments.cascade.calibration.run import DELTA, Run
from deployments.cascade.stats.learn_then_test import Outcome, compute_upper_limit
from deployments.cascade.stats.miss_rate import Shortfall
from deployments.schemas.verification.certificate import POOLED, Certificate, Learned, Policy
from deployments.schemas.verification.messages import QUANTIZED, Decision, LabelPrediction
from deployments.schemas.verification.task import YES_NO

Outcomes = dict[str, Outcome]  # by label, or under POOLED


class RowPredictions(NamedTuple):
    """One row, with each stage's prediction and the reference's."""

    line: int
    predictions: dict[str, LabelPrediction]  # by stage name
    reference: Decision | None  # None if the reference refused the row
    gold: Decision | None = None
    novel_stages: frozenset[str] = frozenset()  # the stages whose gates flag the row

    def find_serving_stage(self, policy: Policy) -> str | None:
        """Return the name of the stage that serves the row under `policy`, or None if the row escalates."""
        # Once a novelty gate flags the row, the quantized stage, which has no gate, is skipped.
        is_flagged = False
        for stage in policy.stages:
            if stage.name in self.novel_stages or (is_flagged and stage.name == QUANTIZED):
                is_flagged = True
                continue
            prediction = self.predictions.get(stage.name, LabelPrediction())
            if prediction.decision and prediction.margin >= stage.thresholds.get(prediction.decision, np.inf):
                return stage.name
        return None


@dataclass
class CalibrationResult:
    certificate: Certificate
    outcomes: dict[float, Outcomes]
    rows: list[RowPredictions]  # no stand-in was trained on these
    label_counts: dict[Decision, int]  # the reference's answers on all rows, training rows included
    shortfalls: list[Shortfall] = field(default_factory=list)  # if there is any, nothing is certified
    alphas_blocked_by_miss_rate: set[float] = field(default_factory=set)  # these would serve without miss-rate bounds
    # For a single stand-in: by bound, its margins and disagreements in their random order.
    samples: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    weights: bytes | None = None
    remarks: list[str] = field(default_factory=list)

    @property
    def unit(self) -> str:
        """The unit of the counts, for messages."""
        calibration = self.certificate.calibration
        return "groups" if calibration and calibration.group_column else "rows"

    def get_outcomes(self, bound: str) -> dict[float, Outcome]:
        return {alpha: outcomes[bound] for alpha, outcomes in self.outcomes.items()}


def make_certificate(
    policies: dict[float, Policy],
    outcomes: dict[float, Outcomes],
    calibration: dict[str, Any],
    task: str | None,
    labels: list[str] | None,
    run: Run | None,
    learned: Learned | None = None,
    novelty_thresholds: dict[str, float] | None = None,
) -> Certificate:
    """Build the certificate from each alpha's policy and outcomes.

    It has CERTA's published layout for per-label YES/NO bounds on the quantized stage alone, and else the chain layout.
    """
    pooled = any(POOLED in level_outcomes for level_outcomes in outcomes.values())
    is_chain = bool(labels or pooled or learned or (run and "stand_in" not in run.seconds_per_row))
    content: dict[str, Any] = {"task": task, "answer_tokens": None if labels else {label: label for label in YES_NO}}
    if is_chain:
        content |= {"format_version": 2, "labels": labels, "pooled": pooled, "learned": learned}
    else:
        content |= {"format_version": 1, "margin_definition": "abs(logit(YES) - logit(NO)) at the answer position"}
    if novelty_thresholds:
        content |= {"format_version": 3, "novelty_thresholds": novelty_thresholds}
    if run:
        has_quantized = any(stage.name == QUANTIZED for policy in policies.values() for stage in policy.stages)
        content |= _describe_run(run, include_stand_in=has_quantized or not is_chain)

    levels = {}
    for alpha, policy in policies.items():
        level = _build_chain_level(policy, outcomes[alpha]) if is_chain else _build_published_level(outcomes[alpha])
        if policy.max_miss_rates:
            level["max_miss_rates"] = policy.max_miss_rates
        levels[_format_alpha(alpha)] = {"chain" if is_chain else "class_conditional": level}
    calibration = {**calibration, "prompt_forms": run and run.prompt_forms}
    return Certificate.model_validate({**content, "alpha": levels, "calibration": calibration})


def _describe_run(run: Run, include_stand_in: bool) -> dict[str, Any]:
    stand_in = run.fingerprint.stand_in if include_stand_in else None
    content: dict[str, Any] = {
        "task": run.task,
        "base_model": run.models["reference"]["model"],
        "fingerprint": run.fingerprint.model_copy(update={"stand_in": stand_in}),
        "answer_tokens": run.answer_tokens,
    }
    if run.definition:
        content["definition"] = run.definition
    if stand_in:
        content |= {"method": stand_in.quantization.upper(), "stand_in_model": run.models["stand_in"]["model"]}
    return content


def _format_alpha(alpha: float) -> str:
    return f"{alpha:.2f}" if round(alpha, 2) == alpha else repr(alpha)


def _build_chain_level(policy: Policy, outcomes: Outcomes) -> dict[str, Any]:
    """Return one alpha's certificate entry in the chain layout."""
    serving_outcomes = {bound: outcome for bound, outcome in outcomes.items() if outcome.served}
    return {
        "stages": policy.stages,
        "coverage": {bound: round(outcome.coverage, 6) for bound, outcome in serving_outcomes.items()},
        "counts": {
            bound: {"tested": outcome.tested, "served": outcome.served, "disagreements": outcome.disagreements}
            for bound, outcome in serving_outcomes.items()
        },
    }


def _build_published_level(outcomes: Outcomes) -> dict[str, Any]:
    """Return one alpha's certificate entry in CERTA's layout: tau is the threshold, cp the Clopper-Pearson limit."""
    level: dict[str, Any] = {}
    for decision, outcome in outcomes.items():
        suffix = decision.lower()
        upper_limit = float(compute_upper_limit(outcome.served, outcome.disagreements, DELTA / 2))
        level |= {
            f"tau_{suffix}": outcome.threshold,
            f"cov_{suffix}_pct": round(100 * outcome.coverage, 4),
            f"cp_{suffix}_pct": round(100 * upper_limit, 4),
            f"escalate_all_{suffix}": outcome.threshold is None,
            f"tested_{suffix}": outcome.tested,
            f"served_{suffix}": outcome.served,
            f"disagreements_{suffix}": outcome.disagreements,
        }
    return level

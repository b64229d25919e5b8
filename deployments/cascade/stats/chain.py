"""Pareto testing (Laufer-Goldshtein et al. 2022): certifies the cheapest chain of stand-ins that meets all bounds.

Tuning rows choose the candidates, their order and their error budgets, identically for every alpha. Other rows test
them. A candidate must pass each miss-rate bound, and each disagreement bound for every prefix of its stages, since a
later stage may be down. That is an intersection-union test, so the bounds need not split the budget.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import bdtr

from deployments.cascade.stats.learn_then_test import find_last_passing

# A share of delta enters at the last candidate that is expected to pass at each of these alphas.
_BUDGET_ENTRIES = ((0.0, 0.4), (0.035, 0.4), (0.07, 0.2))


@dataclass(frozen=True)
class Scores:
    """Each stage's prediction for each row. The cheapest stage is first."""

    margins: np.ndarray  # (stages, rows); -inf where the stage may never serve the row
    predicted_labels: np.ndarray  # (stages, rows)
    reference_labels: np.ndarray  # (rows,); -1 where the reference refused the row
    is_novel: np.ndarray  # (stages, rows)
    has_gate: np.ndarray  # (stages,)

    @property
    def row_count(self) -> int:
        return len(self.reference_labels)

    def get_disagreements(self, stage: int) -> np.ndarray:
        return self.predicted_labels[stage] != self.reference_labels

    def get_servable_margins(self, stage: int) -> np.ndarray:
        """Return `stage`'s logit margins, with -inf for the rows that its novelty gate flags."""
        return np.where(self.is_novel[stage], -np.inf, self.margins[stage])

    def get_stage_inputs(self, stage: int, is_pending: np.ndarray, is_flagged: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that reach `stage`. A row flagged as novel skips every stage without a gate."""
        return is_pending if self.has_gate[stage] else is_pending & ~is_flagged


@dataclass(frozen=True)
class Bounds:
    """What a candidate must meet, besides alpha."""

    label_count: int
    pooled: bool  # one disagreement bound over all labels, and not one for each
    max_miss_rates: dict[int, float] = field(default_factory=dict)  # by label index

    def pool_counts(self, counts: np.ndarray) -> np.ndarray:
        """Convert counts by predicted label, on the last axis, to counts by disagreement bound."""
        return counts.sum(-1, keepdims=True) if self.pooled else counts


@dataclass(frozen=True)
class Candidate:
    stages: dict[int, np.ndarray]  # by stage index: a threshold for each label, which is inf if it is never served
    cost: float  # as a share of the reference's
    expected_alpha: float  # the strictest at which it should pass, which orders the tests
    coverage: float
    has_miss_rate_headroom: bool = True  # whether it is very likely to pass its miss-rate tests


@dataclass(frozen=True)
class _TestCounts:
    served: np.ndarray  # an entry for each prefix of the chain and each disagreement bound that the prefix uses
    disagreeing: np.ndarray
    miss_p_value: float  # the largest over the bounded labels


def certify_chain(
    front: list[Candidate], test: Scores, bounds: Bounds, alphas: list[float], delta: float
) -> dict[float, Candidate]:
    """Return the cheapest passing candidate for each alpha that has one.

    No row of `test` may have influenced `front` or `bounds`.
    """
    if not front:
        return {}
    budgets = np.zeros(len(front))
    for entry_alpha, share in _BUDGET_ENTRIES:
        entry_indices = [
            index
            for index, candidate in enumerate(front)
            if candidate.expected_alpha <= entry_alpha and candidate.has_miss_rate_headroom
        ]
        budgets[max(entry_indices, default=0)] += share * delta
    all_counts = [_count_test_outcomes(candidate, test, bounds) for candidate in front]
    certified = {}
    for alpha in alphas:
        p_values = [
            bdtr(counts.disagreeing, counts.served, alpha).max(initial=counts.miss_p_value) for counts in all_counts
        ]
        index = find_last_passing(np.array(p_values), budgets)
        if index is not None:
            certified[alpha] = front[index]
    return certified


def _count_test_outcomes(candidate: Candidate, test: Scores, bounds: Bounds) -> _TestCounts:
    """Return served and disagreeing counts per chain prefix and bound, and the largest miss-rate p-value."""
    # -1 means that no stage has served the row yet.
    served_labels = np.full(test.row_count, -1)
    is_flagged = np.zeros(test.row_count, bool)
    has_threshold = np.zeros(bounds.label_count, bool)
    is_disagreeing = np.zeros(test.row_count, bool)
    served_counts = []
    disagreement_counts = []
    for stage, thresholds in candidate.stages.items():
        is_input = test.get_stage_inputs(stage, served_labels < 0, is_flagged)
        is_served = is_input & (test.get_servable_margins(stage) >= thresholds[test.predicted_labels[stage]])
        served_labels[is_served] = test.predicted_labels[stage][is_served]
        is_disagreeing |= is_served & test.get_disagreements(stage)
        is_flagged |= test.is_novel[stage]
        has_threshold |= np.isfinite(thresholds)
        is_used = bounds.pool_counts(has_threshold) > 0
        served_counts.append(bounds.pool_counts(count_labels(served_labels, bounds))[is_used])
        disagreement_counts.append(bounds.pool_counts(count_labels(served_labels[is_disagreeing], bounds))[is_used])
    # A prefix misses a subset of the rows that the whole chain misses, so only the whole chain is tested.
    row_counts = count_labels(test.reference_labels, bounds)
    miss_counts = count_labels(test.reference_labels[is_disagreeing], bounds)
    miss_p_values = [bdtr(miss_counts[label], row_counts[label], rate) for label, rate in bounds.max_miss_rates.items()]
    return _TestCounts(
        np.concatenate(served_counts), np.concatenate(disagreement_counts), max(miss_p_values, default=0)
    )


def count_labels(label_indices: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Return the count of each label index, ignoring -1 (no label)."""
    return np.bincount(label_indices[label_indices >= 0], minlength=bounds.label_count)

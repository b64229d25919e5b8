"""Chooses a chain's candidates and their order from tuning rows. It affects power only: `chain.py` ensures validity."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from deployments.cascade.stats.chain import Bounds, Candidate, Scores, count_labels

_RISKS = np.geomspace(0.003, 0.4, 160)  # each stage has one candidate threshold vector for each of these risks
_PREFIX_RISK_INDICES = range(0, 121, 8)  # the indices in _RISKS that are tried for a stage that is not the last
_MAX_STAGE_COUNT = 3
_STAGE_COST_PENALTY = 1.03  # an additional stage must reduce the cost by this factor
_MAX_COST = 0.9  # as a share of the reference's
# Both kinds of bound share one order. In it, a label at its target miss rate ranks like this expected alpha.
_RISK_AT_TARGET_MISS_RATE = 0.07
_TARGET_STANDARD_ERRORS = 1  # between a label's miss-rate bound and its target
_HEADROOM_STANDARD_ERRORS = 2.5  # between that bound and a miss rate that is very likely to pass


def build_pareto_front(
    tuning: Scores, bounds: Bounds, stage_costs: list[float], audit_rate: float, test_row_count: int
) -> list[Candidate]:
    """Return candidates by rising risk and falling cost. `stage_costs` are per row, relative to the reference."""
    search = _ChainSearch(tuning, bounds, stage_costs, audit_rate, test_row_count / tuning.row_count)
    front: list[Candidate] = []
    for candidate in sorted(search.iter_candidates(), key=lambda item: (item.expected_alpha, item.cost)):
        if not front or candidate.cost < front[-1].cost:
            front.append(candidate)
    return front


@dataclass(frozen=True)
class _Prefix:
    """The first stages of a chain, and their results on the tuning rows."""

    is_pending: np.ndarray  # by row
    is_flagged: np.ndarray
    served_counts: np.ndarray  # by predicted label
    disagreement_counts: np.ndarray
    miss_counts: np.ndarray  # by bounded label, with pseudocounts
    stages: dict[int, np.ndarray] = field(default_factory=dict)
    cost: float = 0
    risk: float = 0


class _ChainSearch:
    def __init__(
        self, tuning: Scores, bounds: Bounds, stage_costs: list[float], audit_rate: float, test_scale: float
    ) -> None:
        """`test_scale` is the number of test rows per tuning row."""
        self._tuning = tuning
        self._bounds = bounds
        self._stage_costs = stage_costs
        self._audit_rate = audit_rate
        self._test_scale = test_scale

        # A rare label's few tuning rows show no miss over a wide range of thresholds. Each stage is therefore charged
        # a pseudocount of misses in proportion to its coverage, so that the order begins with safer thresholds.
        self._pseudocount = min(1, 1 / test_scale)
        self._bounded_labels = list(bounds.max_miss_rates)
        row_counts = count_labels(tuning.reference_labels, bounds)[self._bounded_labels] + self._pseudocount
        rates = np.array(list(bounds.max_miss_rates.values()))
        standard_errors = np.sqrt(rates * (1 - rates) / (row_counts * test_scale))
        self._target_miss_counts = row_counts * np.maximum(rates - _TARGET_STANDARD_ERRORS * standard_errors, rates / 4)
        self._safe_miss_counts = row_counts * (rates - _HEADROOM_STANDARD_ERRORS * standard_errors)

        stages = range(len(stage_costs))
        self._grids = [np.maximum(self._build_alpha_grid(stage), self._build_miss_grid(stage)) for stage in stages]
        # For each stage and row, the first index in _RISKS whose thresholds serve the row.
        self._first_indices = [
            (self._grids[stage][:, tuning.predicted_labels[stage]] > tuning.get_servable_margins(stage)).sum(0)
            for stage in stages
        ]

    def iter_candidates(self) -> Iterator[Candidate]:
        all_rows = np.ones(self._tuning.row_count, bool)
        zero_counts = np.zeros(self._bounds.label_count, int)
        empty_prefix = _Prefix(all_rows, ~all_rows, zero_counts, zero_counts, np.zeros(len(self._bounded_labels)))
        return self._extend_prefix(empty_prefix)

    def _extend_prefix(self, prefix: _Prefix) -> Iterator[Candidate]:
        for stage in range(max(prefix.stages, default=-1) + 1, len(self._stage_costs)):
            yield from self._append_stage(prefix, stage)

    def _append_stage(self, prefix: _Prefix, stage: int) -> Iterator[Candidate]:
        """Yield every viable chain that begins with `prefix` and `stage`. The first axis of each array is _RISKS."""
        tuning = self._tuning
        grid = self._grids[stage]
        predicted_labels = tuning.predicted_labels[stage]
        is_input = tuning.get_stage_inputs(stage, prefix.is_pending, prefix.is_flagged)
        is_disagreeing = is_input & tuning.get_disagreements(stage)
        served_counts = prefix.served_counts + self._count_served(stage, is_input, predicted_labels)
        disagreement_counts = prefix.disagreement_counts + self._count_served(stage, is_disagreeing, predicted_labels)
        coverages = served_counts.sum(1) / tuning.row_count
        added_misses = self._count_served(stage, is_disagreeing, tuning.reference_labels)[:, self._bounded_labels]
        miss_counts = prefix.miss_counts + added_misses + self._pseudocount * coverages[:, None]

        pool_counts = self._bounds.pool_counts
        is_used = pool_counts(np.isfinite(grid) | (prefix.served_counts > 0)) > 0
        expected_alphas = self._estimate_alpha(pool_counts(served_counts), pool_counts(disagreement_counts))
        alpha_risks = np.where(is_used, expected_alphas, 0).max(1, initial=prefix.risk)
        miss_ratios = (miss_counts / self._target_miss_counts).max(1, initial=0)
        risks = np.maximum(alpha_risks, _RISK_AT_TARGET_MISS_RATE * miss_ratios)
        has_headroom = (miss_counts <= self._safe_miss_counts).all(1)

        stand_in_cost = prefix.cost + self._stage_costs[stage] * is_input.mean()
        costs = (stand_in_cost + 1 - coverages * (1 - self._audit_rate)) * _STAGE_COST_PENALTY ** len(prefix.stages)
        for index in np.flatnonzero((costs < _MAX_COST) & (miss_ratios <= 1)).tolist():
            stages = {**prefix.stages, stage: grid[index]}
            yield Candidate(stages, costs[index], risks[index], coverages[index], bool(has_headroom[index]))

        if len(prefix.stages) + 1 == _MAX_STAGE_COUNT:
            return
        for index in _PREFIX_RISK_INDICES:
            if served_counts[index].sum() > prefix.served_counts.sum() and miss_ratios[index] <= 1:
                longer_prefix = _Prefix(
                    is_pending=prefix.is_pending & ~(is_input & (self._first_indices[stage] <= index)),
                    is_flagged=prefix.is_flagged | tuning.is_novel[stage],
                    served_counts=served_counts[index],
                    disagreement_counts=disagreement_counts[index],
                    miss_counts=miss_counts[index],
                    stages={**prefix.stages, stage: grid[index]},
                    cost=stand_in_cost,
                    risk=risks[index],
                )
                yield from self._extend_prefix(longer_prefix)

    def _count_served(self, stage: int, mask: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return (risks, labels): how many rows of `mask` the stage serves, grouped by `labels`."""
        label_count = self._bounds.label_count
        cells = (self._first_indices[stage] * label_count + labels)[mask & (labels >= 0)]
        counts = np.bincount(cells, minlength=(len(_RISKS) + 1) * label_count)
        return counts.reshape(-1, label_count)[:-1].cumsum(0)

    def _build_alpha_grid(self, stage: int) -> np.ndarray:
        """Return (risks, labels): the lowest threshold at which the stage alone should pass each risk as alpha."""
        margins = self._tuning.get_servable_margins(stage)
        disagrees = self._tuning.get_disagreements(stage)
        bound_count = 1 if self._bounds.pooled else self._bounds.label_count
        # With a pooled bound, `% 1` maps every label to bound 0.
        bound_indices = self._tuning.predicted_labels[stage] % bound_count
        grid = np.full((len(_RISKS), bound_count), np.inf)
        for bound in range(bound_count):
            rows = np.flatnonzero((bound_indices == bound) & np.isfinite(margins))
            rows = rows[np.argsort(-margins[rows])]
            expected_alphas = self._estimate_alpha(np.arange(1, len(rows) + 1), disagrees[rows].cumsum())
            grid[:, bound] = np.where(expected_alphas <= _RISKS[:, None], margins[rows], np.inf).min(1, initial=np.inf)
        return grid

    def _build_miss_grid(self, stage: int) -> np.ndarray:
        """Return (risks, labels): the lowest threshold at which the stage alone meets each risk's miss rates.

        A bounded label raises the thresholds of only those labels that the stage confuses it with.
        """
        margins = self._tuning.get_servable_margins(stage)
        predicted_labels = self._tuning.predicted_labels[stage]
        is_disagreeing = self._tuning.get_disagreements(stage)
        grid = np.full((len(_RISKS), self._bounds.label_count), -np.inf)
        for label, target_count in zip(self._bounded_labels, self._target_miss_counts, strict=True):
            is_missed = is_disagreeing & (self._tuning.reference_labels == label)
            is_confused = count_labels(predicted_labels[is_missed], self._bounds) > 0
            if not is_confused.any():
                is_confused = np.arange(self._bounds.label_count) != label
            confused_margins = margins[is_confused[predicted_labels] & np.isfinite(margins)]
            if not len(confused_margins):
                continue
            # Interpolate between the margins of consecutive misses, for finer steps than whole rows give.
            missed_margins = np.sort(margins[is_missed & np.isfinite(margins)])[::-1]
            knot_margins = [confused_margins.max(), *missed_margins, confused_margins.min()]
            knot_counts = [0, *(self._pseudocount + np.arange(len(missed_margins) + 1))]
            allowed_counts = target_count * np.minimum(_RISKS / _RISK_AT_TARGET_MISS_RATE, 1)
            thresholds = np.interp(allowed_counts, knot_counts, knot_margins, right=-np.inf)
            grid[:, is_confused] = np.maximum(grid[:, is_confused], thresholds[:, None])
        return grid

    def _estimate_alpha(self, served_counts: np.ndarray, disagreement_counts: np.ndarray) -> np.ndarray:
        """Return Wilson's upper limit for the counts that the test rows are expected to have."""
        z_squared = 1.645**2
        served = served_counts * self._test_scale
        disagreeing = disagreement_counts * self._test_scale
        variance = disagreeing * (served - disagreeing) / np.maximum(served, 1e-9)
        half_width = np.sqrt(z_squared * variance + z_squared**2 / 4)
        return (disagreeing + z_squared / 2 + half_width) / (served + z_squared)

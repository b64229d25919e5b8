"""Learn-then-Test for one bound: the lowest threshold above which disagreement is provably at most alpha.

Thresholds are tested in descending order with exact binomial tails. A test that passes carries its error budget over
to the next; one that fails loses it. Budget enters at thresholds chosen from pilot rows that are never tested, so the
order and the budgets are fixed before any test row is seen, and the family-wise error rate is at most `delta`.

Every alpha has the same order and budgets. A p-value only shrinks as alpha grows, so a threshold that passes at one
alpha passes at every larger one, and coverage never falls.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, betaincinv

GRID = np.append(2.0 ** (np.arange(96, -97, -1) / 16), 0.0)
_TARGET_POWER = 0.8
_TRIAL_COUNT = 60
_MAX_ROW_COUNT = 50_000


@dataclass(frozen=True)
class Outcome:
    threshold: float | None
    tested: int
    served: int = 0  # tested rows at or above the threshold
    disagreements: int = 0  # among the served rows

    @property
    def coverage(self) -> float:
        return self.served / self.tested if self.tested else 0.0


def get_pilot_size(row_count: int) -> int:
    """Return how many leading rows only allocate the error budget, and are not tested."""
    return row_count // 10


def certify_threshold(
    margins: np.ndarray, disagrees: np.ndarray, alpha: float, delta: float, min_threshold: float = 0
) -> Outcome:
    """Return the lowest margin threshold that bounds disagreement by `alpha`. `threshold` is None if none passes.

    The rows must be in random order. A threshold below `min_threshold` fails its test.
    """
    if not len(margins):
        return Outcome(None, 0)
    pilot_size = get_pilot_size(len(margins))
    test_margins = margins[pilot_size:]
    budgets = _allocate_budgets(margins[:pilot_size], disagrees[:pilot_size], len(test_margins), delta)
    served_counts = count_at_or_above(test_margins, GRID)
    disagreement_counts = count_at_or_above(test_margins[disagrees[pilot_size:]], GRID)
    is_eligible = (served_counts > 0) & (min_threshold <= GRID)
    index = find_last_passing(np.where(is_eligible, bdtr(disagreement_counts, served_counts, alpha), 1), budgets)
    if index is None:
        return Outcome(None, len(test_margins))
    return Outcome(float(GRID[index]), len(test_margins), int(served_counts[index]), int(disagreement_counts[index]))


def find_last_passing(p_values: np.ndarray, budgets: np.ndarray) -> int | None:
    """Return the index of the last test that passes under the fallback procedure, or None.

    A test's significance level is its own budget, plus the previous test's level if that one passed.
    """
    last_index = None
    level = 0.0
    for index, budget in enumerate(budgets):
        level += budget
        if level > 0 and p_values[index] <= level:
            last_index = index
        else:
            level = 0.0
    return last_index


def count_at_or_above(margins: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(margins) - np.searchsorted(np.sort(margins), thresholds, side="left")


def compute_upper_limit(row_count: np.ndarray | int, disagreement_count: np.ndarray | int, level: float) -> np.ndarray:
    """Return the one-sided Clopper-Pearson upper limit of the disagreement rate, at confidence 1 - `level`."""
    agreement_count = np.subtract(row_count, disagreement_count)
    limit = betaincinv(np.add(disagreement_count, 1), np.maximum(agreement_count, 1), 1 - level)
    return np.where(agreement_count > 0, limit, 1.0)


def estimate_required_rows(margins: np.ndarray, disagrees: np.ndarray, alpha: float, delta: float) -> int | None:
    """Estimate by resampling the row count that certifies with `_TARGET_POWER`. Return None over `_MAX_ROW_COUNT`."""
    row_count = max(compute_min_row_count(delta, alpha), len(margins))
    random = np.random.default_rng(0)
    while len(margins) and (row_count := math.ceil(row_count * 1.2)) <= _MAX_ROW_COUNT:
        failure_count = 0
        for _ in range(_TRIAL_COUNT):
            indices = random.integers(len(margins), size=row_count)
            failure_count += certify_threshold(margins[indices], disagrees[indices], alpha, delta).threshold is None
            if failure_count > (1 - _TARGET_POWER) * _TRIAL_COUNT:
                break
        else:
            return math.ceil(row_count * 1.2)  # power rises steeply, and this sample may be optimistic
    return None


def compute_min_row_count(level: float, rate: float) -> int:
    """Return the fewest error-free rows that bound an error rate by `rate`, at the significance level `level`."""
    return math.ceil(math.log(level) / math.log1p(-rate))


def _allocate_budgets(
    pilot_margins: np.ndarray, pilot_disagrees: np.ndarray, test_count: int, delta: float
) -> np.ndarray:
    """Return the part of `delta` that enters at each threshold of GRID.

    The entry thresholds suit the strictest default alpha that these rows can reach. A large sample has three. A small
    one has one, and a pilot disagreement above it rules that alpha out.
    """
    for alpha in (0.01, 0.05, 0.10):
        is_large_sample = test_count >= 3 * compute_min_row_count(delta / 3, alpha)
        coverages = (0.3, 0.6, 0.9) if is_large_sample else (0.5,)
        min_coverage = 1.15 * compute_min_row_count(delta / len(coverages), alpha) / test_count
        entries = [_find_threshold_for_coverage(pilot_margins, max(coverage, min_coverage)) for coverage in coverages]
        has_enough_rows = test_count >= compute_min_row_count(delta, alpha)
        if is_large_sample or (has_enough_rows and not pilot_disagrees[pilot_margins >= entries[0]].any()):
            break
    budgets = np.zeros(len(GRID))
    for threshold in entries:
        budgets[np.argmax(threshold >= GRID)] += delta / len(entries)
    return budgets


def _find_threshold_for_coverage(margins: np.ndarray, coverage: float) -> float:
    """Return the threshold that the share `coverage` of `margins` reaches: 0 for full coverage or no margins."""
    return np.sort(margins)[int((1 - coverage) * len(margins))] if coverage < 1 and len(margins) else 0.0

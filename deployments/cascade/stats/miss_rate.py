"""Bounds on each label's miss rate: the share of the reference's rows of that label that are served as another."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from deployments.cascade.stats.learn_then_test import GRID, compute_min_row_count, count_at_or_above
from deployments.common.errors import SetupError

CRITICAL_MISS_RATE = 0.10  # the default for both labels of a two-label task, and for a critical label
ORDINARY_MISS_RATE = 1 / 3  # the default for any other label
_MIN_MISSES_AT_BOUND = 10  # an ordinary label is bounded if its test rows would have this many misses at the bound
_SHORTFALL_LEVEL = 0.05  # the significance level that a required label must be able to reach with no miss
_ROW_COUNT_HEADROOM = 2  # the minimum row count allows no miss at all, so the advised count is larger


class Shortfall(NamedTuple):
    """A label whose miss rate must be bounded, and that has too few test rows for it."""

    label: str
    row_count: int
    min_row_count: int

    def estimate_total_row_count(self, total_row_count: int) -> int:
        """Return the size that a file like this one, of `total_row_count` rows, needs to test the label."""
        factor = _ROW_COUNT_HEADROOM * self.min_row_count / max(self.row_count, 1)
        return math.ceil(total_row_count * factor / 100) * 100


@dataclass(frozen=True)
class MissRateOptions:
    max_miss_rate: float | None = None  # None selects the default bounds, and 1 disables them
    critical_labels: tuple[str, ...] = ()

    def get_required_bounds(self, labels: list[str]) -> dict[str, float]:
        """Return the miss-rate bounds that must be certified. Raise SetupError for an unknown critical label."""
        if unknown := {label.casefold() for label in self.critical_labels} - {label.casefold() for label in labels}:
            raise SetupError(f"--critical: {min(unknown)!r} is not one of the task's labels")
        if self.max_miss_rate == 1:
            return {}
        critical = {label.casefold() for label in self.critical_labels}
        required = [label for label in labels if len(labels) == 2 or label.casefold() in critical]
        return dict.fromkeys(required, self.max_miss_rate or CRITICAL_MISS_RATE)

    def select_bounds(self, test_row_counts: Mapping[str, float]) -> dict[str, float]:
        """Return the required bounds, and one for each other label that has enough rows in `test_row_counts`."""
        required = self.get_required_bounds(list(test_row_counts))
        if self.max_miss_rate == 1:
            return {}
        rate = self.max_miss_rate or ORDINARY_MISS_RATE
        if self.critical_labels:  # then max_miss_rate is meant for those labels
            rate = max(rate, ORDINARY_MISS_RATE)
        ordinary = {label: rate for label, count in test_row_counts.items() if count * rate >= _MIN_MISSES_AT_BOUND}
        return ordinary | required

    def find_shortfalls(self, test_row_counts: Mapping[str, float]) -> list[Shortfall]:
        """Return the labels that require a miss-rate bound and have too few test rows for it."""
        shortfalls = [
            Shortfall(label, int(test_row_counts[label]), compute_min_row_count(_SHORTFALL_LEVEL, rate))
            for label, rate in self.get_required_bounds(list(test_row_counts)).items()
        ]
        return [shortfall for shortfall in shortfalls if shortfall.row_count < shortfall.min_row_count]


DEFAULT_MISS_RATE_OPTIONS = MissRateOptions()


def find_min_threshold(missed_margins: np.ndarray, row_count: int, max_miss_rate: float, delta: float) -> float:
    """Return the lowest threshold in GRID that bounds one label's miss rate, or inf if there is none.

    The reference gave the label to `row_count` rows. `missed_margins` are the stand-in's margins on those of them that
    it labels differently. The miss rate can only grow as the threshold falls, so this is a fixed-sequence test.
    """
    passes = bdtr(count_at_or_above(missed_margins, GRID), row_count, max_miss_rate) <= delta
    return float(GRID[passes].min(initial=np.inf))

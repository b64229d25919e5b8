"""Tests whether stored answers are the reference's, allowing for the reference's disagreement with itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy.special import bdtrc, betaincinv

from deployments.cascade.calibration.run import DELTA
from deployments.schemas.verification.messages import Decision

_SIGNIFICANCE_LEVEL = 0.01
_INCONCLUSIVE_LEVEL = 0.15  # a p-value between these two levels calls for a larger sample


class RepeatedAnswer(NamedTuple):
    """One row's stored answer, and two new answers of the reference."""

    line: int
    stored: Decision
    first: Decision
    second: Decision | None  # None if it was not needed


@dataclass(frozen=True)
class ConsistencyCheck:
    answers: Sequence[RepeatedAnswer]

    @property
    def changed_lines(self) -> list[int]:
        """The input lines whose stored answer differs from the reference model's first new answer to that row."""
        return sorted(answer.line for answer in self.answers if answer.stored != answer.first)

    @property
    def repeat_count(self) -> int:
        return sum(answer.second is not None for answer in self.answers)

    @property
    def self_disagreement_count(self) -> int:
        return sum(answer.second not in (None, answer.first) for answer in self.answers)

    @property
    def is_rejected(self) -> bool:
        return self._compute_p_value() < _SIGNIFICANCE_LEVEL

    @property
    def is_inconclusive(self) -> bool:
        return _SIGNIFICANCE_LEVEL <= self._compute_p_value() < _INCONCLUSIVE_LEVEL

    @property
    def min_alpha(self) -> float:
        """A lower bound on how often any cheaper model must differ from the reference model.

        It is half the rate at which the reference gives two answers to one prompt. In each such pair, at least
        one answer differs from the cheaper model's.
        """
        return self.self_disagreement_count / max(self.repeat_count, 1) / 2

    @property
    def min_alpha_lower_bound(self) -> float:
        """The Clopper-Pearson lower bound of `min_alpha`, at confidence 1 - DELTA."""
        count = self.self_disagreement_count
        return float(betaincinv(count, self.repeat_count - count + 1, DELTA)) / 2 if count else 0

    def _compute_p_value(self) -> float:
        """Return the p-value of the hypothesis that the stored answers and the new ones come from one model.

        Under it, when exactly two of a row's three answers agree, the outlier is the stored one with probability 1/3.
        """
        # `answer[1:]` is (stored, first, second).
        split_answers = [answer for answer in self.answers if answer.second and len(set(answer[1:])) == 2]
        stored_outlier_count = sum(answer.first == answer.second for answer in split_answers)
        return float(bdtrc(stored_outlier_count - 1, len(split_answers), 1 / 3)) if stored_outlier_count else 1

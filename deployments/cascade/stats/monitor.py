"""A sequential test of whether an error rate, such as disagreement with the reference, exceeds its bound.

The test statistic is a supermartingale while the rate is within the bound. By Ville's inequality, such a monitor ever
alarms with probability at most 1 / ALARM_THRESHOLD, however long it runs.
"""

from dataclasses import dataclass, field

ALARM_THRESHOLD = 40
_RATE_MULTIPLES = (1.25, 1.5, 2, 3, 5, 8)  # the alternative hypotheses, as multiples of the bound
_HORIZON = 1000  # a drift may begin at any audit; the first `_HORIZON` audits get half of the prior weight


@dataclass
class Monitor:
    """The field names are the keys of the JSON in the audit store."""

    alpha: float  # the bound on the error rate
    audits: int = 0
    disagreements: int = 0
    stakes: list[float] = field(default_factory=lambda: [0.0] * len(_RATE_MULTIPLES))  # weighted likelihood ratios
    alarmed: bool = False

    @property
    def martingale_value(self) -> float:
        unspent_prior = _HORIZON / (_HORIZON + self.audits)
        return sum(self.stakes) / len(self.stakes) + unspent_prior

    def record(self, is_error: bool, monitor_count: int = 1) -> None:
        """Add one observation, and set `alarmed` permanently once the test rejects.

        `monitor_count` monitors share the false-alarm budget equally.
        """
        self.audits += 1
        self.disagreements += is_error
        if self.alarmed:
            return
        change_point_prior = _HORIZON / ((_HORIZON + self.audits - 1) * (_HORIZON + self.audits))
        for index, multiple in enumerate(_RATE_MULTIPLES):
            rate = min(self.alpha * multiple, (1 + self.alpha) / 2)
            likelihood_ratio = rate / self.alpha if is_error else (1 - rate) / (1 - self.alpha)
            self.stakes[index] = (self.stakes[index] + change_point_prior) * likelihood_ratio
        self.alarmed = self.martingale_value >= ALARM_THRESHOLD * monitor_count

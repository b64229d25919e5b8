"""One level's results on the rows that trained no stand-in, and the verdict that summarizes them."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from deployments.cascade.calibration.result import CalibrationResult, RowPredictions
from deployments.cascade.calibration.run import Run, select_primary_alpha
from deployments.cascade.stats.miss_rate import Shortfall
from deployments.schemas.verification.certificate import Policy
from deployments.schemas.verification.messages import Decision

_MIN_SPEEDUP = 1.05  # a smaller one is within timing noise
_MAX_NAMED_LABELS = 3


class LabelStatistics(NamedTuple):
    label: str
    row_count: int  # rows that the reference gave this label
    served_count: int  # rows that a stand-in served with this label
    disagreement_count: int  # among the served rows
    miss_count: int  # of the reference's rows, those served with another label

    @property
    def miss_rate(self) -> float:
        return self.miss_count / max(self.row_count, 1)


class Disagreement(NamedTuple):
    margin: float
    line: int
    stage: str
    decision: Decision | None
    reference: Decision | None
    gold: Decision | None


@dataclass
class Assessment:
    result: CalibrationResult
    run: Run | None
    alpha: float

    def __post_init__(self) -> None:
        self.policy: Policy = self.result.certificate.policies[self.alpha]
        self.rows: list[RowPredictions] = self.result.rows
        self._stages = [row.find_serving_stage(self.policy) for row in self.rows]
        self._served = [(row, stage) for row, stage in zip(self.rows, self._stages, strict=True) if stage]

    @classmethod
    def from_primary_alpha(cls, result: CalibrationResult, run: Run | None) -> "Assessment":
        """Assess `result` at the alpha nearest to 0.05."""
        return cls(result, run, select_primary_alpha(result.outcomes))

    @property
    def coverage(self) -> float:
        return len(self._served) / max(len(self.rows), 1)

    @property
    def stage_shares(self) -> dict[str, float]:
        """The share of all rows that each stage serves."""
        return {stage.name: self._stages.count(stage.name) / len(self.rows) for stage in self.policy.stages}

    @property
    def reference_share(self) -> float:
        """The share of rows that are escalated or audited."""
        return 1 - self.coverage * (1 - (self.run.audit_rate if self.run else 0))

    @property
    def seconds_per_row(self) -> float:
        """The cascade's mean time per row, over each stage that a row reaches and the reference. 0 without `run`."""
        if not self.run:
            return 0
        seconds = self.reference_share * self.run.seconds_per_row["reference"]
        pending_share = 1.0
        for stage, share in self.stage_shares.items():
            seconds += pending_share * self.run.get_stage_seconds(stage)
            pending_share -= share
        return seconds

    def format_verdict(self, include_payback: bool = True) -> str:
        """Return one line with the speedup, the coverage and the bounds, or with why nothing is saved."""
        if self.result.shortfalls:
            return "nothing is certified: too few rows to bound a miss rate"
        if not self._served:
            return "this saves nothing: no stand-in may serve"
        bounds = ", ".join(
            [f"{self.coverage:.0%} served", f"at most {100 * self.alpha:g}% differ", *self._format_miss_rate_bounds()]
        )
        run = self.run
        if not run:
            return bounds
        calibration = self.result.certificate.model_dump()["calibration"]
        # --learn asks about one row of each group.
        recorded_count = calibration["rows" if "rows_tested" in calibration else "rows_recorded"]
        reference_s = run.seconds_per_row["reference"]
        if run.has_endpoint:
            speedup = 1 / max(self.reference_share, 1e-3)
            benefit = "fewer calls to the endpoint"
            calibration_cost = recorded_count - run.precomputed_answer_count
            saving_per_row = 1 - self.reference_share
        else:
            speedup = reference_s / self.seconds_per_row
            benefit = "faster"
            calibration_cost = (
                recorded_count * sum(run.seconds_per_row.values()) - run.precomputed_answer_count * reference_s
            )
            saving_per_row = reference_s - self.seconds_per_row
        if speedup < _MIN_SPEEDUP:
            return f"this saves nothing: {speedup:.2f}× as fast as the reference alone, {bounds}"
        verdict = f"{speedup:.1f}× {benefit}, {bounds}"
        # Rounded to two significant digits.
        payback_row_count = float(f"{calibration_cost / saving_per_row:.2g}")
        if include_payback:
            verdict += f"; pays for its calibration after {payback_row_count:,.0f} rows"
        return verdict

    def _format_miss_rate_bounds(self) -> list[str]:
        max_miss_rates = self.policy.max_miss_rates
        phrases = []
        for rate in sorted(set(max_miss_rates.values())):
            labels = [label for label, label_rate in max_miss_rates.items() if label_rate == rate]
            if len(labels) == len(self.result.label_counts):
                subject = "each label"
            elif len(labels) > _MAX_NAMED_LABELS:
                subject = f"each of {len(labels)} labels"
            else:
                subject = " and of ".join(labels)
            phrases.append(f"at most {100 * rate:.3g}% of {subject} missed")
        return phrases

    def format_miss_rate_notes(self) -> list[str]:
        """Return notes on the row counts that a miss-rate bound requires, or else on the most missed labels."""
        if self.result.shortfalls:
            return [self._format_shortfall(shortfall) for shortfall in self.result.shortfalls]
        notes = []
        missed = [statistics for statistics in self.compute_label_statistics() if statistics.miss_count]
        missed.sort(key=lambda statistics: -statistics.miss_rate)
        if missed:
            counts = ", ".join(
                f"{statistics.label} {statistics.miss_count:,} of {statistics.row_count:,} ({statistics.miss_rate:.1%})"
                for statistics in missed[:_MAX_NAMED_LABELS]
            )
            notes.append(f"Missed most, that is, served as another label: {counts}.")
        label_count = len(self.result.label_counts)
        unbounded_count = label_count - len(self.policy.max_miss_rates)
        if self._served and unbounded_count:
            notes.append(f"The miss rates of {unbounded_count} of the {label_count} labels are not bounded.")
        return notes

    def _format_shortfall(self, shortfall: Shortfall) -> str:
        unit = self.result.unit
        label_counts = self.result.label_counts
        note = (
            f"A bound on the miss rate of {shortfall.label} needs at least {shortfall.min_row_count} test {unit} "
            f"with that label, and there are {shortfall.row_count}."
        )
        if label_counts[shortfall.label]:
            total = shortfall.estimate_total_row_count(sum(label_counts.values()))
            note += f" Calibrate on about {total:,} {unit} like these."
        return note

    def compute_label_statistics(self) -> list[LabelStatistics]:
        disagreements = self.list_disagreements()
        row_counts = Counter(row.reference for row in self.rows)
        served_counts = Counter(row.predictions[stage].decision for row, stage in self._served)
        disagreement_counts = Counter(disagreement.decision for disagreement in disagreements)
        miss_counts = Counter(disagreement.reference for disagreement in disagreements)
        return [
            LabelStatistics(
                label, row_counts[label], served_counts[label], disagreement_counts[label], miss_counts[label]
            )
            for label in self.result.certificate.decisions
        ]

    def list_disagreements(self) -> list[Disagreement]:
        """Return the served rows that differ from the reference, by descending margin."""
        disagreements = []
        for row, stage in self._served:
            prediction = row.predictions[stage]
            if prediction.decision != row.reference:
                disagreements.append(
                    Disagreement(prediction.margin, row.line, stage, prediction.decision, row.reference, row.gold)
                )
        return sorted(disagreements, key=lambda disagreement: -disagreement.margin)

    def format_accuracy(self) -> str | None:
        """Describe the accuracy of the reference and of the cascade on the gold labels, if there are any."""
        gold_rows = [(row, stage) for row, stage in zip(self.rows, self._stages, strict=True) if row.gold]
        if not gold_rows:
            return None
        count = len(gold_rows)
        reference_accuracy = sum(row.reference == row.gold for row, _ in gold_rows) / count
        correct_count = 0
        for row, stage in gold_rows:
            decision = row.predictions[stage].decision if stage else row.reference
            correct_count += decision == row.gold
        cascade_accuracy = correct_count / count
        return (
            f"Of {count:,} true labels, the reference gives {reference_accuracy:.1%} "
            f"and the cascade {cascade_accuracy:.1%}."
        )

    def format_label_shares(self) -> str:
        """Describe the reference's answers on all rows, and not only on the test rows."""
        label_counts = Counter(self.result.label_counts)
        total = label_counts.total()
        top_labels = label_counts.most_common(2)
        if not total:
            return "The reference gave no label on any row."
        if top_labels[0][1] == total:
            return (
                f"The reference answered {top_labels[0][0]} on every row. Agreeing with it is then no sign of a "
                "useful task: check the template, the answer tokens and the rows."
            )
        listed_labels = list(label_counts.items()) if len(label_counts) == 2 else top_labels
        first, second = (f"{label} on {count / total:.1%}" for label, count in listed_labels)
        return f"The reference answered {first} of the rows, and {second}."

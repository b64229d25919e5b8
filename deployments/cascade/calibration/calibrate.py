"""Certifies one stand-in from its recorded outputs."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from deployments.cascade.calibration.result import CalibrationResult, RowPredictions, make_certificate
from deployments.cascade.calibration.run import ALPHAS, DELTA, Run, Sample
from deployments.cascade.stats.learn_then_test import certify_threshold, estimate_required_rows
from deployments.cascade.stats.miss_rate import DEFAULT_MISS_RATE_OPTIONS, MissRateOptions, find_min_threshold
from deployments.schemas.verification.certificate import POOLED, Policy, StageThresholds
from deployments.schemas.verification.messages import QUANTIZED, Decision, LabelPrediction
from deployments.schemas.verification.task import YES_NO

_MAX_ADVICE_COUNT = 4  # each line of advice runs a simulation


@dataclass(frozen=True, order=True)
class Record:
    prompt_hash: str  # empty if the records have none
    decision: Decision
    margin: float
    reference_decision: Decision  # empty if the reference refused the row
    group: str = ""
    line: int = field(default=0, compare=False)
    gold: Decision | None = field(default=None, compare=False)


def is_pooled(labels: list[str] | None, per_label: bool) -> bool:
    """Return whether one bound covers all labels, instead of one bound for each."""
    return len(labels or YES_NO) > 2 and not per_label


def calibrate(
    records: list[Record],
    alphas: tuple[float, ...] = ALPHAS,
    *,
    excluded: int = 0,
    group_column: str | None = None,
    task: str | None = None,
    run: Run | None = None,
    labels: list[str] | None = None,
    per_label: bool = False,
    miss_rate_options: MissRateOptions = DEFAULT_MISS_RATE_OPTIONS,
) -> CalibrationResult:
    """Certify the quantized stand-in's margin thresholds at each of `alphas`, with Learn then Test."""
    records = sorted(records)
    decisions = labels or list(YES_NO)
    pooled = is_pooled(labels, per_label)
    # A row's key is its prompt's hash where it has one, since the last bits of a margin differ between runs.
    keys = [record.prompt_hash or [record.decision, record.margin, record.reference_decision] for record in records]
    sample = Sample.from_rows(keys, _build_row_names(records), [record.group for record in records], group_column)
    shuffled = [records[index] for index in sample.order]

    reference_counts = Counter(record.reference_decision for record in shuffled)
    label_counts = {label: reference_counts[label] for label in decisions}
    shortfalls = miss_rate_options.find_shortfalls(label_counts)
    max_miss_rates = miss_rate_options.select_bounds(label_counts)
    min_thresholds = dict.fromkeys([*decisions, POOLED], math.inf)
    if not shortfalls:
        min_thresholds = _find_min_thresholds(shuffled, label_counts, max_miss_rates)

    used_labels = [label for label in decisions if label_counts[label]]  # any other label always escalates
    labels_by_bound = {POOLED: used_labels} if pooled else {label: [label] for label in decisions}
    samples = {bound: _select_sample(shuffled, set(bound_labels)) for bound, bound_labels in labels_by_bound.items()}
    delta = DELTA / len(samples)
    outcomes = {}
    policies = {}
    blocked_alphas = set()
    for alpha in sorted(alphas):
        outcomes[alpha] = {
            bound: certify_threshold(*samples[bound], alpha, delta, min_thresholds[bound]) for bound in samples
        }
        thresholds = {
            label: outcome.threshold
            for bound, outcome in outcomes[alpha].items()
            for label in labels_by_bound[bound]
            if outcome.threshold is not None
        }
        policies[alpha] = Policy(stages=[])
        if thresholds:
            stage = StageThresholds(name=QUANTIZED, thresholds=thresholds)
            policies[alpha] = Policy(stages=[stage], max_miss_rates=max_miss_rates)
        for bound, outcome in outcomes[alpha].items():
            if outcome.threshold is None and certify_threshold(*samples[bound], alpha, delta).threshold is not None:
                blocked_alphas.add(alpha)

    calibration = {**sample.metadata, "rows_excluded": excluded}
    certificate = make_certificate(policies, outcomes, calibration, task, labels, run)
    rows = [_build_row_prediction(record) for record in shuffled]
    return CalibrationResult(certificate, outcomes, rows, label_counts, shortfalls, blocked_alphas, samples)


def _build_row_prediction(record: Record) -> RowPredictions:
    predictions = {QUANTIZED: LabelPrediction(record.decision, record.margin)}
    return RowPredictions(record.line, predictions, record.reference_decision or None, record.gold)


def _select_sample(records: list[Record], decisions: set[Decision]) -> tuple[np.ndarray, np.ndarray]:
    """Return the margins and disagreements of the records on which the stand-in gave one of `decisions`."""
    selected = [record for record in records if record.decision in decisions]
    margins = np.array([record.margin for record in selected], dtype=float)
    return margins, np.array([record.reference_decision != record.decision for record in selected], dtype=bool)


def _find_min_thresholds(
    records: list[Record], label_counts: dict[Decision, int], max_miss_rates: dict[Decision, float]
) -> dict[str, float]:
    """Return the lowest margin threshold that meets `max_miss_rates`: by label, and for POOLED with 3+ labels."""
    has_two_labels = len(label_counts) == 2
    missed_margins: dict[Decision, list[float]] = {label: [] for label in max_miss_rates}
    for record in records:
        if record.reference_decision in max_miss_rates and record.decision != record.reference_decision:
            missed_margins[record.reference_decision].append(record.margin)
    delta = DELTA / 2 if has_two_labels else DELTA
    thresholds = {
        label: find_min_threshold(np.array(missed_margins[label]), label_counts[label], rate, delta)
        for label, rate in max_miss_rates.items()
    }
    if has_two_labels:  # two separate sequences: each label's threshold determines the other's miss rate
        first, second = label_counts
        return {first: thresholds.get(second, 0), second: thresholds.get(first, 0)}
    # One sequence, in which each threshold must pass every label's test.
    return dict.fromkeys([*label_counts, POOLED], max(thresholds.values(), default=0))


def build_advice(result: CalibrationResult, alpha: float) -> list[str]:
    """Explain each bound that has no threshold at `alpha`."""
    if result.shortfalls:  # the verdict explains these
        return []
    if alpha in result.alphas_blocked_by_miss_rate:
        return ["thresholds that meet this alpha were rejected, since they fail a miss-rate bound; more rows may help"]
    bounds = [bound for bound in result.samples if result.outcomes[alpha][bound].threshold is None]
    lines = [_build_bound_advice(result, alpha, bound) for bound in bounds[:_MAX_ADVICE_COUNT]]
    if len(bounds) > _MAX_ADVICE_COUNT:
        lines.append(f"{len(bounds) - _MAX_ADVICE_COUNT} more labels have no threshold")
    return lines


def _build_bound_advice(result: CalibrationResult, alpha: float, bound: str) -> str:
    """Return a sentence on how many rows `bound` (a label, or POOLED) needs to be certified at `alpha`."""
    margins, disagrees = result.samples[bound]
    name = "the task" if bound == POOLED else bound
    if not len(margins):
        return f"the stand-in never answered {name} on these rows, so there is no telling how many it needs"
    required_count = estimate_required_rows(margins, disagrees, alpha, DELTA / len(result.samples))
    if required_count is None:
        observed = f"{disagrees.sum():,} of its {len(margins):,} disagree, too many of them at wide margins"
        return f"no practical number of {result.unit} like these would certify {name}: {observed}"
    total = math.ceil(required_count * len(result.rows) / len(margins) / 10) * 10
    return f"{name} would need about {total:,} {result.unit} in all, if they are like these {len(result.rows):,}"


def _build_row_names(records: list[Record]) -> list[str]:
    """Return an identifier per record: its prompt hash, or else its decision, margin and occurrence number."""
    output_counts = Counter[Record]()
    names = []
    for record in records:
        outputs = replace(record, group="")
        output_counts[outputs] += 1
        names.append(record.prompt_hash or repr((outputs.decision, float(outputs.margin), output_counts[outputs])))
    return names

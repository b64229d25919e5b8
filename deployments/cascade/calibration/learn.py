"""Trains stand-ins on the training rows, and certifies their cheapest chain on the test rows."""

import hashlib
import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.numpy

from deployments.cascade.calibration.learned_stages import TrainedStages, train_stages
from deployments.cascade.calibration.result import CalibrationResult, Outcomes, RowPredictions, make_certificate
from deployments.cascade.calibration.run import DELTA, Run
from deployments.cascade.stages.heads import Heads, StagePredictions
from deployments.cascade.stats.chain import Bounds, Candidate, Scores, certify_chain
from deployments.cascade.stats.learn_then_test import Outcome
from deployments.cascade.stats.miss_rate import DEFAULT_MISS_RATE_OPTIONS, MissRateOptions, Shortfall
from deployments.cascade.stats.pareto import build_pareto_front
from deployments.common.errors import ContextLengthError, SetupError
from deployments.schemas.verification.certificate import (
    MAX_WEIGHT_BYTES,
    POOLED,
    FeatureModel,
    Learned,
    Policy,
    StageThresholds,
)
from deployments.schemas.verification.messages import QUANTIZED, WORDS, Decision, LabelPrediction
from deployments.schemas.verification.task import YES_NO

MIN_ROW_COUNT = 300
MIN_ENDPOINT_CALL_S = 0.25  # a call to an endpoint is billed, so it counts as at least this much local time
_MIN_LABEL_ROW_COUNT = 5  # a label with fewer training rows always escalates
_MAX_AFFORDABLE_COST = 0.5  # of a feature model, as a share of the time that a served row saves
_TIMED_ROW_COUNT = 500


@dataclass
class Example:
    line: int
    text: str
    reference: LabelPrediction  # if the reference refused the row, it has an `error` and no decision
    gold: Decision | None = None
    quantized: LabelPrediction | None = None
    vectors: dict[str, list[float]] = field(default_factory=dict)  # by feature model


def compute_test_size(row_count: int) -> int:
    """Return how many rows to hold out for testing. Beyond a few thousand, a row helps more in training."""
    return max(min(row_count // 3, 2500), row_count // 6)


def get_reference_cost_s(run: Run) -> float:
    """Return the reference's cost per row, in seconds."""
    return max(run.seconds_per_row["reference"], MIN_ENDPOINT_CALL_S if run.has_endpoint else 1e-6)


class CandidateStages:
    """The candidate stages, trained and tuned on the training rows only."""

    def __init__(
        self,
        rows: list[Example],
        run: Run,
        models: dict[str, FeatureModel] | None,
        pooled: bool,
        miss_rate_options: MissRateOptions = DEFAULT_MISS_RATE_OPTIONS,
    ) -> None:
        """Train and time the stages on `rows`, adding their times to `run.seconds_per_row`.

        If `models` is None, nothing is learned, and the quantized model is the only stage.
        """
        self._run = run
        self._models = models or {}
        self._pooled = pooled
        self._miss_rate_options = miss_rate_options
        self._labels = run.labels or list(YES_NO)
        self._label_indices: dict[Decision | None, int] = {label: index for index, label in enumerate(self._labels)}
        labeled_rows = [row for row in rows if row.reference.decision]
        refused_rows = [row for row in rows if not row.reference.decision]
        if not labeled_rows:
            raise SetupError(f"the reference gave no label for any of the {len(rows):,} training rows")
        self._max_characters = _find_max_characters(labeled_rows, refused_rows)
        self._label_counts = Counter(row.reference.decision for row in labeled_rows)
        self.rare_labels = [label for label in self._labels if self._label_counts[label] < _MIN_LABEL_ROW_COUNT]

        self._trained = TrainedStages() if models is None else self._train_stages(labeled_rows)
        self._heads = Heads(self._trained.arrays, self._trained.mixes, self._trained.novelty_thresholds)
        self._time_stages(labeled_rows[:_TIMED_ROW_COUNT])
        has_quantized = any(row.quantized is not None for row in rows)
        stage_names = [*self._trained.mixes, QUANTIZED] if has_quantized else list(self._trained.mixes)
        self.names = sorted(stage_names, key=run.get_stage_seconds)
        # No head was trained on a refused row, so the final heads' predictions for it are out of sample.
        tuning_rows = self._build_row_predictions(labeled_rows, self._trained.out_of_fold_predictions)
        self._tuning = self._build_scores(tuning_rows + self._predict_rows(refused_rows))

    def list_candidates(self, test_row_count: int) -> list[Candidate]:
        """Return the chains that a test on `test_row_count` rows would try: none if a required label is too rare."""
        if self.estimate_shortfalls(test_row_count):
            return []
        return self._build_front(self._select_bounds(test_row_count), test_row_count)

    def estimate_shortfalls(self, test_row_count: int) -> list[Shortfall]:
        """Return the labels that are expected to have too few of `test_row_count` rows for their miss-rate bound."""
        return self._miss_rate_options.find_shortfalls(self._estimate_label_counts(test_row_count))

    def compute_agreement(self, stage_name: str) -> float:
        """Return the fraction of tuning rows on which the stage predicts the reference's label."""
        return 1 - self._tuning.get_disagreements(self.names.index(stage_name)).mean()

    def certify(self, rows: list[Example], alphas: list[float], calibration: dict[str, Any]) -> CalibrationResult:
        """Certify the cheapest chain at each of `alphas` on the held-out test `rows`."""
        row_predictions = self._predict_rows(rows)
        test = self._build_scores(row_predictions)
        test_counts = Counter(row.reference.decision for row in rows)
        shortfalls = self._miss_rate_options.find_shortfalls({label: test_counts[label] for label in self._labels})
        bounds = self._select_bounds(len(rows))
        certified = {} if shortfalls else self._certify_bounds(test, bounds, alphas)
        blocked_alphas: set[float] = set()
        if bounds.max_miss_rates and not shortfalls and len(certified) < len(alphas):  # only to explain the result
            certified_without_miss_rates = self._certify_bounds(test, replace(bounds, max_miss_rates={}), alphas)
            blocked_alphas = set(certified_without_miss_rates) - set(certified)

        policies = {alpha: self._build_policy(certified.get(alpha), bounds) for alpha in sorted(alphas)}
        outcomes = {alpha: self._count_outcomes(policy, row_predictions) for alpha, policy in policies.items()}
        used_stages = {stage.name for policy in policies.values() for stage in policy.stages}
        learned, weights = self._export_stages(used_stages)
        thresholds = {name: value for name, value in self._trained.novelty_thresholds.items() if name in used_stages}
        certificate = make_certificate(
            policies, outcomes, calibration, None, self._run.labels, self._run, learned, thresholds
        )
        return CalibrationResult(
            certificate,
            outcomes,
            row_predictions,
            label_counts={label: self._label_counts[label] + test_counts[label] for label in self._labels},
            shortfalls=shortfalls,
            alphas_blocked_by_miss_rate=blocked_alphas,
            weights=weights,
        )

    def _train_stages(self, rows: list[Example]) -> TrainedStages:
        label_indices = np.array([self._label_indices[row.reference.decision] for row in rows])
        targets = np.eye(len(self._labels), dtype=np.float32)[label_indices]
        for index, row in enumerate(rows):
            if row.reference.probabilities:
                targets[index] = row.reference.probabilities
        saved_seconds_per_row = (1 - self._run.audit_rate) * get_reference_cost_s(self._run)
        max_seconds = _MAX_AFFORDABLE_COST * saved_seconds_per_row
        affordable_models = {name for name in self._models if self._run.seconds_per_row.get(name, 0) < max_seconds}
        vectors = {name: _stack_vectors(rows, name) for name in self._models}
        return train_stages([row.text for row in rows], vectors, targets, label_indices, affordable_models)

    def _time_stages(self, rows: list[Example]) -> None:
        """Time each learned stage on `rows`, and add the result to the stage's entry in `run.seconds_per_row`."""
        seconds_per_row = self._run.seconds_per_row
        for name in self._trained.mixes:
            start_time = time.perf_counter()
            self._predict_stage(name, rows)
            seconds_per_row[name] = seconds_per_row.get(name, 0) + (time.perf_counter() - start_time) / len(rows)

    def _predict_stage(self, stage_name: str, rows: list[Example]) -> StagePredictions:
        vectors = {name: _stack_vectors(rows, name) for name in self._trained.mixes[stage_name] if name != WORDS}
        return self._heads.predict(stage_name, [row.text for row in rows], vectors)

    def _predict_rows(self, rows: list[Example]) -> list[RowPredictions]:
        if not rows:
            return []
        return self._build_row_predictions(
            rows, {name: self._predict_stage(name, rows) for name in self._trained.mixes}
        )

    def _build_row_predictions(self, rows: list[Example], stages: dict[str, StagePredictions]) -> list[RowPredictions]:
        row_predictions = []
        for index, row in enumerate(rows):
            predictions = {QUANTIZED: row.quantized} if row.quantized else {}
            novel_stages = set()
            # A longer row skips the learned stages, since they cannot tell whether the reference would refuse it.
            if len(row.text) <= self._max_characters:
                for name, stage in stages.items():
                    predictions[name] = LabelPrediction(
                        self._labels[stage.label_indices[index]], float(stage.margins[index])
                    )
                    if stage.is_novel[index]:
                        novel_stages.add(name)
            row_predictions.append(
                RowPredictions(row.line, predictions, row.reference.decision, row.gold, frozenset(novel_stages))
            )
        return row_predictions

    def _build_scores(self, rows: list[RowPredictions]) -> Scores:
        """Convert `rows` to (stage, row) arrays. A missing or rare label gets the margin -inf: never served."""
        shape = (len(self.names), len(rows))
        scores = Scores(
            margins=np.full(shape, -np.inf),
            predicted_labels=np.zeros(shape, int),
            reference_labels=np.array([self._label_indices.get(row.reference, -1) for row in rows], int),
            is_novel=np.zeros(shape, bool),
            has_gate=np.array([name != QUANTIZED for name in self.names]),
        )
        rare_labels = set(self.rare_labels)
        for index, row in enumerate(rows):
            for stage, name in enumerate(self.names):
                prediction = row.predictions.get(name, LabelPrediction())
                if prediction.decision is None:
                    continue
                scores.predicted_labels[stage, index] = self._label_indices[prediction.decision]
                scores.is_novel[stage, index] = name in row.novel_stages
                if prediction.decision not in rare_labels:
                    scores.margins[stage, index] = prediction.margin
        return scores

    def _estimate_label_counts(self, test_row_count: int) -> dict[str, float]:
        return {label: self._label_counts[label] * test_row_count / self._tuning.row_count for label in self._labels}

    def _select_bounds(self, test_row_count: int) -> Bounds:
        """Return the bounds to test. Only training rows choose the labels, so the hypotheses ignore the test rows."""
        rates = self._miss_rate_options.select_bounds(self._estimate_label_counts(test_row_count))
        rates_by_index = {self._label_indices[label]: rate for label, rate in rates.items()}
        return Bounds(len(self._labels), self._pooled, rates_by_index)

    def _build_front(self, bounds: Bounds, test_row_count: int) -> list[Candidate]:
        """Return the Pareto front of candidate chains, by rising risk and falling cost."""
        if not test_row_count:
            return []
        costs = [self._run.get_stage_seconds(name) / get_reference_cost_s(self._run) for name in self.names]
        return build_pareto_front(self._tuning, bounds, costs, self._run.audit_rate, test_row_count)

    def _certify_bounds(self, test: Scores, bounds: Bounds, alphas: list[float]) -> dict[float, Candidate]:
        return certify_chain(self._build_front(bounds, test.row_count), test, bounds, alphas, DELTA)

    def _build_policy(self, candidate: Candidate | None, bounds: Bounds) -> Policy:
        """Convert `candidate` to a policy. None gives a policy with no stage, under which every row escalates."""
        if candidate is None:
            return Policy(stages=[])
        stages = []
        for stage, thresholds in candidate.stages.items():
            thresholds_by_label = {
                label: threshold
                for label, threshold in zip(self._labels, thresholds.tolist(), strict=True)
                if np.isfinite(threshold) and label not in self.rare_labels
            }
            stages.append(StageThresholds(name=self.names[stage], thresholds=thresholds_by_label))
        max_miss_rates = {self._labels[index]: rate for index, rate in bounds.max_miss_rates.items()}
        return Policy(stages=stages, max_miss_rates=max_miss_rates)

    def _count_outcomes(self, policy: Policy, rows: list[RowPredictions]) -> Outcomes:
        """Count tested, served and disagreeing rows by bound. An escalated row counts under the last stage's label."""
        last_stage = policy.stages[-1] if policy.stages else StageThresholds(name="", thresholds={})
        tested = Counter[str | None]()
        served = Counter[str | None]()
        disagreeing = Counter[str | None]()
        for row in rows:
            stage_name = row.find_serving_stage(policy)
            decision = row.predictions.get(stage_name or last_stage.name, LabelPrediction()).decision
            bound = POOLED if self._pooled else decision
            tested[bound] += 1
            if stage_name:
                served[bound] += 1
                disagreeing[bound] += decision != row.reference
        thresholds = {label: last_stage.thresholds.get(label) for label in self._labels}
        if self._pooled:
            thresholds = {POOLED: min(last_stage.thresholds.values(), default=None)}
        return {
            bound: Outcome(threshold, tested[bound], served[bound], disagreeing[bound])
            for bound, threshold in thresholds.items()
        }

    def _export_stages(self, stage_names: set[str]) -> tuple[Learned | None, bytes | None]:
        """Return the metadata and safetensors bytes of the heads that `stage_names` use, or (None, None) if none."""
        mixes = {name: mix for name, mix in self._trained.mixes.items() if name in stage_names}
        head_names = {head_name for mix in mixes.values() for head_name in mix}
        if not head_names:
            return None, None
        arrays = {key: array for key, array in self._trained.arrays.items() if key.rpartition(".")[0] in head_names}
        weights = safetensors.numpy.save(arrays)
        if len(weights) > MAX_WEIGHT_BYTES:
            raise SetupError(f"the weights would be over {MAX_WEIGHT_BYTES >> 20} MB; name fewer --features")
        learned = Learned(
            weights_sha256=hashlib.sha256(weights).hexdigest(),
            most_characters=self._max_characters,
            feature_models={name: model for name, model in self._models.items() if name in head_names},
            stages=mixes,
        )
        return learned, weights


def _find_max_characters(labeled_rows: list[Example], refused_rows: list[Example]) -> int:
    """Return the length of the longest text that the learned stages may serve.

    A row that the reference found too long lowers it only if at least half of the rows that long were too long.
    Other such rows are dense in tokens, and count as disagreements in the test.
    """
    labeled_lengths = sorted(len(row.text) for row in labeled_rows)
    too_long_lengths = sorted(
        len(row.text) for row in refused_rows if isinstance(row.reference.error, ContextLengthError)
    )
    for index, length in enumerate(too_long_lengths):
        longer_labeled_count = len(labeled_lengths) - bisect_left(labeled_lengths, length)
        if len(too_long_lengths) - index >= longer_labeled_count:
            return min(length - 1, labeled_lengths[-1])
    return labeled_lengths[-1]


def _stack_vectors(rows: list[Example], model_name: str) -> np.ndarray:
    return np.array([row.vectors[model_name] for row in rows], np.float32)

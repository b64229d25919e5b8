"""Trains stand-ins on the reference's answers and certifies their cheapest chain, or estimates the result."""

from dataclasses import dataclass
from pathlib import Path

from deployments.cascade.calibration.calibrate import is_pooled
from deployments.cascade.calibration.learn import (
    MIN_ROW_COUNT,
    CandidateStages,
    Example,
    compute_test_size,
    get_reference_cost_s,
)
from deployments.cascade.calibration.pipeline import remarks
from deployments.cascade.calibration.pipeline.collector import CollectionError, PredictionCollector
from deployments.cascade.calibration.pipeline.inputs import CalibrationOptions, InputRow, Measurer, TaskContext
from deployments.cascade.calibration.pipeline.reference import ReferenceAnswers
from deployments.cascade.calibration.pipeline.sampling import sample_rows
from deployments.cascade.calibration.result import CalibrationResult
from deployments.cascade.calibration.run import Run, select_primary_alpha
from deployments.cascade.stats.chain import Candidate
from deployments.common.errors import ServiceError, SetupError
from deployments.schemas.verification.certificate import FeatureModel
from deployments.schemas.verification.messages import QUANTIZED, WORDS, Role

_TIMED_ROW_COUNT = 24
_MAX_QUANTIZED_COST = 0.8  # relative to the reference; a slower quantized model is not run on the other rows
_STAGE_TITLES = {WORDS: "words alone", QUANTIZED: "the quantized model"}


@dataclass(frozen=True)
class Estimate:
    candidate: Candidate | None  # the chain that is likely to be certified at `alpha`
    run: Run
    alpha: float
    sample_size: int
    row_count: int
    unanswered_count: int
    remarks: list[str]


class LearningPipeline:
    """One calibration. Call either `certify_chain` or `estimate_savings`, once."""

    def __init__(
        self,
        context: TaskContext,
        rows: list[InputRow],
        measurer: Measurer,
        options: CalibrationOptions,
        cache_path: Path,
        train_heads: bool = True,
    ) -> None:
        """Without `train_heads`, the quantized model is the only stage, and only `estimate_savings` applies."""
        self._context = context
        self._measurer = measurer
        self._options = options
        self._cache_path = cache_path
        self._train_heads = train_heads
        self._sample = sample_rows(rows, options.group_column)
        self._rows = self._sample.rows
        if train_heads:
            self._check_row_count()
        training_count = len(self._rows) - (compute_test_size(len(self._rows)) if train_heads else 0)
        self._training_rows = self._rows[:training_count]
        self._test_rows = self._rows[training_count:]
        self._reference = ReferenceAnswers(self._create_collector("reference"))
        self._remarks: list[str] = []
        self._excluded_rows: dict[int, str] = {}  # the error code, by line

    def certify_chain(self) -> tuple[CalibrationResult, Run]:
        """Collect the reference model's answers, train the stand-ins, and certify their cheapest chain on test rows."""
        self._reference.validate_stored_answers(self._rows)
        alphas = self._reference.select_alphas(self._options.alphas, self._test_rows)
        # A wrong template fails on these rows. A label that they lack is too rare for its miss rate to be bounded.
        first_rows = self._training_rows[: max(MIN_ROW_COUNT, len(self._test_rows) // 5)]
        self._reference.collect_answers(first_rows)
        self._reference.check_label_variety(first_rows)
        self._reference.collect_answers(self._rows)

        run, examples, feature_models = self._measure_stand_ins(self._rows)
        stand_ins = self._train_stand_ins(examples, run, feature_models)
        test_examples = [examples[row.line] for row in self._test_rows if row.line in examples]
        counts = {"rows_tested": len(test_examples), "rows_excluded": len(self._excluded_rows)}
        result = stand_ins.certify(test_examples, list(alphas), self._sample.metadata | counts)
        if not result.shortfalls:
            result.remarks += _describe_unused_stages(stand_ins, result.certificate.stage_names)
        result.remarks += self._list_remarks(stand_ins, self._rows)
        return result, run

    def estimate_savings(self) -> Estimate:
        """Estimate the cheapest certifiable chain from training rows only, so that it cannot bias the guarantee."""
        self._reference.validate_stored_answers(self._training_rows)
        self._reference.collect_answers(self._training_rows[:MIN_ROW_COUNT])
        rows = [row for row in self._training_rows if self._reference.has_result(row)]
        if not any(row.precomputed_answer for row in rows):
            self._reference.collector.check_any_decision(rows)

        run, examples, feature_models = self._measure_stand_ins(rows)
        stand_ins = self._train_stand_ins(examples, run, feature_models)
        test_row_count = len(self._test_rows or self._rows)
        front = stand_ins.list_candidates(test_row_count)
        candidates = {
            alpha: candidate
            for alpha in self._options.alphas
            for candidate in front  # from the most expensive to the cheapest, so the cheapest remains
            if candidate.expected_alpha <= alpha
        }
        used_stages = {stand_ins.names[index] for candidate in candidates.values() for index in candidate.stages}
        shortfalls = stand_ins.estimate_shortfalls(test_row_count)
        stage_remarks = remarks.describe_shortfalls(shortfalls) or _describe_unused_stages(stand_ins, used_stages)
        alpha = select_primary_alpha(self._options.alphas)
        return Estimate(
            candidate=candidates.get(alpha),
            run=run,
            alpha=alpha,
            sample_size=len(examples),
            row_count=len(self._rows),
            unanswered_count=sum(not self._reference.has_result(row) for row in self._rows),
            remarks=stage_remarks + self._list_remarks(stand_ins, rows),
        )

    def _check_row_count(self) -> None:
        if len(self._rows) >= MIN_ROW_COUNT:
            return
        unit = "groups" if self._options.group_column else "rows"
        message = (
            f"learning needs at least {MIN_ROW_COUNT} {unit}, and a few thousand are better; got {len(self._rows)}"
        )
        if self._sample.duplicate_lines:
            message += (
                f", not counting {len(self._sample.duplicate_lines):,} rows that repeat another row's text, "
                "apart from a number, an id or a small edit"
            )
        raise SetupError(message)

    def _create_collector(self, role: Role) -> PredictionCollector:
        fingerprint = self._context.fingerprint
        return PredictionCollector(self._measurer, role, fingerprint, self._cache_path, self._options.retry_delays_s)

    def _measure_stand_ins(
        self, rows: list[InputRow]
    ) -> tuple[Run, dict[int, Example], dict[str, FeatureModel] | None]:
        """Run the quantized and feature models on `rows`. Return the run, the examples by line, and the feature models.

        A row that a feature model cannot read is omitted. The feature models are None if no heads are trained.
        """
        reference = self._reference
        run = self._context.create_run(self._rows, self._options.group_column, reference.collector.get_snapshot())
        run.seconds_per_row["reference"] = reference.collector.cache.get_seconds_per_row()
        run.precomputed_answer_count = sum(map(reference.is_precomputed, rows))
        examples = {
            row.line: Example(row.line, row.prompt.text, reference.get_prediction(row), row.gold) for row in rows
        }
        if self._context.fingerprint.stand_in:
            self._add_quantized_predictions(rows, examples, run)
        if not self._train_heads:
            return run, examples, None
        feature_models = {name: self._add_features(name, examples, run) for name in self._options.feature_models}
        return run, examples, feature_models

    def _add_quantized_predictions(self, rows: list[InputRow], examples: dict[int, Example], run: Run) -> None:
        """Add the quantized model's predictions to `examples` and its time to `run`, or a remark if it is unusable."""
        collector = self._create_collector("stand_in")
        timed_rows = [row for row in rows if examples[row.line].reference.decision][:_TIMED_ROW_COUNT]
        try:
            collector.fill_cache(timed_rows)
            collector.check_any_decision(timed_rows)
        except CollectionError as error:  # for example, the list of labels exceeds its context length
            self._remarks.append(f"The quantized model is left out: {error}.")
            return
        relative_cost = collector.cache.get_seconds_per_row() / get_reference_cost_s(run)
        if relative_cost > _MAX_QUANTIZED_COST:
            speedup = 1 / relative_cost
            self._remarks.append(f"The quantized model does not pay: it is {speedup:.2f}× as fast as the reference.")
            return
        collector.fill_cache(rows)
        run.seconds_per_row["stand_in"] = collector.cache.get_seconds_per_row()
        for row in rows:
            examples[row.line].quantized = collector.get_prediction(row)

    def _add_features(self, model_name: str, examples: dict[int, Example], run: Run) -> FeatureModel:
        """Add the model's vectors to `examples` and its time to `run`. Delete the examples that it cannot read."""
        batches = self._measurer.measure_features([example.text for example in examples.values()], model_name)
        results = [result for batch in batches for result in batch]
        features = []
        for line, result in zip(list(examples), results, strict=True):
            if isinstance(result, ServiceError):
                self._excluded_rows[line] = result.code
                del examples[line]
            else:
                examples[line].vectors[model_name] = result.vector
                features.append(result)
        if not features:
            raise SetupError(f"{model_name} could read no row: {results[0]}")
        run.seconds_per_row[model_name] = sum(result.seconds for result in features) / len(features)
        return features[0].model

    def _train_stand_ins(
        self, examples: dict[int, Example], run: Run, feature_models: dict[str, FeatureModel] | None
    ) -> CandidateStages:
        training_examples = [examples[row.line] for row in self._training_rows if row.line in examples]
        pooled = is_pooled(run.labels, self._options.per_label)
        return CandidateStages(training_examples, run, feature_models, pooled, self._options.miss_rate_options)

    def _list_remarks(self, stand_ins: CandidateStages, rows: list[InputRow]) -> list[str]:
        predictions = {row.line: self._reference.get_prediction(row) for row in rows}
        error_codes = {line: prediction.error.code for line, prediction in predictions.items() if prediction.error}
        rare_labels = remarks.format_names(stand_ins.rare_labels)
        return [
            *self._remarks,
            *([f"These labels have too few training rows, and escalate: {rare_labels}."] if rare_labels else []),
            *remarks.describe_duplicates(self._sample.duplicate_lines),
            *remarks.describe_reference_errors(error_codes),
            *remarks.describe_excluded_rows(self._excluded_rows),
            *self._reference.list_remarks(rows),
        ]


def _describe_unused_stages(stand_ins: CandidateStages, used_stages: set[str]) -> list[str]:
    """Return at most one remark on the stages that are not in `used_stages`, the union over all alphas."""
    learned_stages = [name for name in stand_ins.names if name != QUANTIZED]
    if learned_stages and used_stages.isdisjoint(learned_stages):
        agreement = max(map(stand_ins.compute_agreement, learned_stages))
        return [
            f"A learned stand-in does not pay on these rows: the best agrees with the reference on {agreement:.0%}."
        ]
    unused_stages = [_STAGE_TITLES.get(name, name) for name in stand_ins.names if name not in used_stages]
    return [f"Left out, since it does not pay: {remarks.format_names(unused_stages)}."] if unused_stages else []

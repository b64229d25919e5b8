"""The reference's answer for each row: from the cache, from the caller's precomputed answers, or from a new call."""

from collections import defaultdict
from collections.abc import Callable

from deployments.cascade.calibration.pipeline.collector import CollectionError, PredictionCollector, Results
from deployments.cascade.calibration.pipeline.consistency import ConsistencyCheck, RepeatedAnswer
from deployments.cascade.calibration.pipeline.inputs import InputRow, PromptResult
from deployments.cascade.calibration.pipeline.remarks import format_levels, format_lines
from deployments.common.errors import SetupError
from deployments.schemas.verification.messages import Decision, LabelPrediction

_SAMPLE_SIZES = (100, 300)  # the second is used only if the first is inconclusive


class PrecomputedAnswersError(SetupError):
    """The precomputed answers differ from the reference's significantly more than its own answers do."""


class ReferenceAnswers:
    def __init__(self, collector: PredictionCollector) -> None:
        self.collector = collector
        self._cache = collector.cache
        self._samples: defaultdict[str, list[PromptResult]] = defaultdict(list)  # this run's answers to stored rows
        self._checks: list[ConsistencyCheck] = []
        self._remarks: list[str] = []

    def get_prediction(self, row: InputRow) -> LabelPrediction:
        prediction = self.collector.get_prediction(row)
        return LabelPrediction(row.precomputed_answer) if self.is_precomputed(row) else prediction

    def is_precomputed(self, row: InputRow) -> bool:
        """Return whether `row`'s answer comes from the input file, since the cache has no decision for it."""
        return row.precomputed_answer is not None and not self.collector.get_prediction(row).decision

    def has_result(self, row: InputRow) -> bool:
        return row.precomputed_answer is not None or row.prompt_hash in self._cache

    def collect_answers(self, rows: list[InputRow]) -> None:
        """Call the reference model for each row that has neither a precomputed answer nor a cache entry."""
        self.collector.fill_cache(row for row in rows if row.precomputed_answer is None)

    def validate_stored_answers(self, rows: list[InputRow]) -> None:
        """Test a sample of the stored answers against new reference calls. Call it first, with `rows` in random order.

        Cached answers that fail are discarded. Precomputed answers that fail raise PrecomputedAnswersError.
        """
        self._validate_cache(rows)
        try:
            check = self._check_answers(rows, lambda row: row.precomputed_answer)
        finally:
            self._cache_samples()
        if check.is_rejected:
            raise PrecomputedAnswersError(f"{_describe_check(check)}, on line {format_lines(check.changed_lines)}")
        self._checks.append(check)

    def select_alphas(self, alphas: tuple[float, ...], test_rows: list[InputRow]) -> tuple[float, ...]:
        """Return `alphas`, without those that the reference's self-disagreement rules out if test answers are stored.

        Stored answers may be more consistent than the reference is now, and would then pass a test that it fails.
        """
        if not any(map(self.has_result, test_rows)):
            return alphas
        check = self._get_largest_check()
        selected = tuple(alpha for alpha in alphas if alpha >= check.min_alpha_lower_bound)
        if not selected:
            raise SetupError(f"no level can be certified on stored answers: {_describe_noise(check)}")
        if dropped := alphas[: -len(selected)]:
            self._remarks.append(f"Alpha {format_levels(dropped)} cannot be certified on stored answers.")
        return selected

    def check_label_variety(self, rows: list[InputRow]) -> None:
        """Raise CollectionError unless the reference model gave at least two different labels on `rows`."""
        decisions = [decision for row in rows if (decision := self.get_prediction(row).decision)]
        if not decisions:
            self.collector.check_any_decision(rows)
        if len(set(decisions)) == 1:
            raise CollectionError(
                f"the reference answered only {decisions[0]} in {len(decisions):,} rows; "
                "check the template, the labels and the rows"
            )

    def list_remarks(self, rows: list[InputRow]) -> list[str]:
        check = self._get_largest_check()
        noise = [f"Asked twice, {_describe_noise(check)}."] if check.self_disagreement_count else []
        return [*noise, *self._remarks, self._describe_calls(rows)]

    def _validate_cache(self, rows: list[InputRow]) -> None:
        """Drop cached answers from another model version, and all of them if a sample disagrees with new calls."""

        def get_cached_answer(row: InputRow) -> Decision | None:
            return self.collector.get_prediction(row).decision

        cached_rows = [row for row in rows if get_cached_answer(row)]
        self._draw_samples(cached_rows[: _SAMPLE_SIZES[0]], 1)  # the replies name the current snapshot
        self._cache.drop_other_snapshots(self.collector.get_snapshot())
        if dropped_count := sum(row.prompt_hash not in self._cache for row in cached_rows):
            self._remarks.append(
                f"{dropped_count:,} cached answers were from another model snapshot, and were not used."
            )
        check = self._check_answers(cached_rows, get_cached_answer)
        if check.is_rejected:
            self._cache.invalidate_entries()
            self._remarks.append(f"The cached answers were discarded: {_describe_check(check)}.")
        else:
            self._checks.append(check)
        self._cache_samples()

    def _check_answers(
        self, rows: list[InputRow], get_stored_answer: Callable[[InputRow], Decision | None]
    ) -> ConsistencyCheck:
        """Compare a sample of stored answers with new ones. Ask a second time only if a first answer differs."""
        stored_answers = [(row, answer) for row in rows if (answer := get_stored_answer(row))]
        for sample_size in _SAMPLE_SIZES:
            check = self._compare_answers(stored_answers[:sample_size], 1)
            if check.changed_lines:
                check = self._compare_answers(stored_answers[:sample_size], 2)
            if not check.is_inconclusive:
                break
        return check

    def _compare_answers(self, stored_answers: list[tuple[InputRow, Decision]], draw_count: int) -> ConsistencyCheck:
        """Pair each stored answer with new ones, calling the reference model until each row has `draw_count`."""
        self._draw_samples([row for row, _ in stored_answers], draw_count)
        answers = []
        for row, stored_answer in stored_answers:
            first, *others = [result.prediction.decision for result in self._samples[row.prompt_hash]]
            if first:
                answers.append(RepeatedAnswer(row.line, stored_answer, first, others[0] if others else None))
        return ConsistencyCheck(answers)

    def _draw_samples(self, rows: list[InputRow], draw_count: int) -> None:
        """Call the reference model once for each row with fewer than `draw_count` results in this run and no error."""

        def store_results(results: Results) -> None:
            for prompt_hash, result in results.items():
                self._samples[prompt_hash].append(result)

        def needs_draw(row: InputRow) -> bool:
            results = self._samples[row.prompt_hash]
            if any(result.prediction.error for result in results):
                return False
            return len(results) < draw_count

        self.collector.measure_rows(list(filter(needs_draw, rows)), store_results)

    def _cache_samples(self) -> None:
        """Cache the first new answer of each sampled row that has no entry.

        An existing entry is kept, so that the next sample also tests it, and a rerun gives the same certificate.
        """
        self._cache.add_results(
            {
                prompt_hash: results[0]
                for prompt_hash, results in self._samples.items()
                if results and prompt_hash not in self._cache
            }
        )

    def _get_largest_check(self) -> ConsistencyCheck:
        return max(self._checks, key=lambda check: check.repeat_count)

    def _describe_calls(self, rows: list[InputRow]) -> str:
        collector = self.collector
        sample_count = sum(map(len, self._samples.values()))
        first_answer_count = collector.result_count - sample_count
        other_count = collector.call_count - collector.result_count
        parts = [f"{first_answer_count:,} for rows with no stored answer"]
        if sample_count:
            parts.append(f"{sample_count:,} to check stored answers")
        if other_count > 0:
            parts.append(f"{other_count:,} that failed and were retried")
        description = f"This run made {collector.call_count:,} reference calls: {', '.join(parts)}."
        reused_count = sum(self.has_result(row) and row.prompt_hash not in collector.measured_hashes for row in rows)
        return f"{description} {reused_count:,} more rows had a stored answer." if reused_count else description


def _describe_check(check: ConsistencyCheck) -> str:
    return (
        f"the reference differs from itself on {check.self_disagreement_count} of {check.repeat_count} rows, "
        f"and from these answers on {len(check.changed_lines)} of {len(check.answers)}"
    )


def _describe_noise(check: ConsistencyCheck) -> str:
    return (
        f"the reference differs from itself on {check.self_disagreement_count} of {check.repeat_count} rows, "
        f"which rules out serving every row at an alpha below {check.min_alpha:.2g}"
    )

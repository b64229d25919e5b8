"""One row's failure neither stops a calibration nor is paid for again."""

from collections import Counter

import pytest

from deployments.cascade.calibration.pipeline.collector import CollectionError, CollectionInterruptedError
from deployments.cascade.calibration.pipeline.inputs import CalibrationOptions
from deployments.cascade.calibration.pipeline.recording import certify_records, record_outputs
from deployments.cli.calibrate.input_rows import Columns, read_input_rows
from deployments.cli.calibrate.records import read_records, write_records
from deployments.cli.main import main
from deployments.common.errors import (
    BillingError,
    ContextLengthError,
    NoLabelError,
    OverloadedError,
    PromptRefusedError,
    RequestTooLargeError,
    SetupError,
    UnavailableError,
)
from deployments.schemas.verification.messages import LabelPrediction
from tests.support.cascade.measurer import FakeMeasurer, create_pipeline, create_rows
from tests.support.topics import KEYWORDS_BY_LABEL, get_topic, make_story

LABELS = list(KEYWORDS_BY_LABEL)
TEXTS = [make_story(seed) for seed in range(600)]
ROWS = create_rows(TEXTS)


def certify(measurer, output_directory, rows=ROWS, **options):
    return create_pipeline(measurer, rows, output_directory, **options).certify_chain()[0]


def test_permanent_failures_are_reported_and_cached(tmp_path):
    errors = {f"no {index}th {'x' * index}": PromptRefusedError("flagged") for index in range(1, 4)}
    errors |= {TEXTS[9]: NoLabelError("no label"), "long " * 100: ContextLengthError("too long")}
    rows = create_rows([*TEXTS, *(text for text in errors if text not in TEXTS)])
    measurer = FakeMeasurer(lambda text: errors.get(text) or get_topic(text), LABELS)
    for _ in range(2):
        result = certify(measurer, tmp_path, rows)
        assert (
            "The reference gave no label on 5 rows, which count as disagreements where a stand-in serves them: "
            "line 604 (too long); line 10 (the reply is not a label); line 601, 602, 603 (refused by the provider)."
        ) in result.remarks
        assert result.certificate.learned.max_characters > 50  # a short refused row is no limit on length
    assert [measurer.calls.count(text) for text in errors] == [1] * 5


def test_transient_failures_are_retried_and_counted(tmp_path):
    failures = Counter(dict.fromkeys(TEXTS[::10], 2))

    def answer(text):
        failures[text] -= 1
        return OverloadedError("rate limit") if failures[text] >= 0 else get_topic(text)

    measurer = FakeMeasurer(answer, LABELS)
    result = certify(measurer, tmp_path)
    assert len(measurer.calls) == 720
    assert result.remarks[-1] == (
        "This run made 720 reference calls: 600 for rows with no stored answer, 120 that failed and were retried."
    )


def test_row_that_always_fails_is_reported_and_not_cached(tmp_path):
    measurer = FakeMeasurer(lambda text: UnavailableError("HTTP 500") if text == TEXTS[4] else get_topic(text), LABELS)
    assert any("line 5 (model_unavailable)" in remark for remark in certify(measurer, tmp_path).remarks)
    measurer.answer = get_topic
    assert not any("no label" in remark for remark in certify(measurer, tmp_path).remarks)


@pytest.mark.parametrize(
    ("error", "max_failed_calls"), [(BillingError("no quota"), 16), (UnavailableError("down"), 80)]
)
def test_outage_stops_quickly_and_loses_no_answer(tmp_path, error, max_failed_calls):
    measurer = FakeMeasurer(lambda text: error if len(measurer.calls) > 150 else get_topic(text), LABELS)
    with pytest.raises(CollectionInterruptedError, match=str(error)):
        certify(measurer, tmp_path)
    assert len(measurer.calls) <= 150 + max_failed_calls
    resumed = FakeMeasurer(get_topic, LABELS)
    certify(resumed, tmp_path)
    assert len(resumed.calls) == 100 + 450


@pytest.mark.parametrize(
    ("answer", "message", "call_count"),
    [(NoLabelError("no label"), "gave no label on 16 of 16 rows", 16), ("Travel", "answered only Travel", 300)],
)
def test_wrong_task_fails_early_and_recovers(tmp_path, answer, message, call_count):
    measurer = FakeMeasurer(lambda text: answer, LABELS)
    with pytest.raises(CollectionError, match=message):
        certify(measurer, tmp_path)
    assert len(measurer.calls) == call_count
    result = certify(FakeMeasurer(get_topic, LABELS), tmp_path)
    assert all(row.reference == get_topic(TEXTS[row.line - 1]) for row in result.rows)
    assert not any("no label" in remark for remark in result.remarks)


def test_unused_label_escalates(tmp_path):
    result = certify(FakeMeasurer(get_topic, [*LABELS, "Sport"]), tmp_path)
    assert {label for stage in result.certificate.policies[0.1].stages for label in stage.thresholds} == set(LABELS)
    assert "These labels have too few training rows, and escalate: Sport." in result.remarks


def test_row_without_features_is_excluded(tmp_path):
    measurer = FakeMeasurer(
        get_topic, LABELS, embed=lambda text: RequestTooLargeError("") if text == TEXTS[2] else [len(text), 1.0]
    )
    result = certify(measurer, tmp_path, feature_models=("embedder",))
    assert "Excluded 1 rows that a stand-in cannot read: line 3 (too large for the service)." in result.remarks


def test_quantized_calibration_counts_a_refusal_as_a_disagreement(tmp_path):
    def predict(text):
        return (
            LabelPrediction(error=ContextLengthError("too long"))
            if text == TEXTS[0]
            else LabelPrediction(get_topic(text), 3)
        )

    labels = [*LABELS, "Sport"]
    measurer = FakeMeasurer(
        lambda text: PromptRefusedError("") if text in TEXTS[1:21] else get_topic(text), labels, predict
    )
    options = CalibrationOptions(alphas=(0.01, 0.1))
    recording = record_outputs(measurer.get_context(), ROWS, measurer, options, tmp_path / "answers.jsonl")
    assert sorted(measurer.calls) == sorted(TEXTS[1:])
    result = certify_records(read_records(write_records(tmp_path, recording, has_gold=False), None), options)
    assert sum(row.reference != row.predictions["quantized"].decision for row in result.rows) == 20
    assert not result.certificate.policies[0.01].stages
    assert set(result.certificate.policies[0.1].stages[0].thresholds) == set(LABELS)


def test_stage_that_any_level_uses_is_not_left_out(tmp_path):
    """Words alone meet the verdict's level. Only the strictest needs the quantized model, for the texts with no cue."""
    cue_words = {word for words in KEYWORDS_BY_LABEL.values() for word in words}
    texts = [
        text for seed, text in enumerate(map(make_story, range(1500))) if seed % 3 == 0 or cue_words & set(text.split())
    ]
    measurer = FakeMeasurer(get_topic, LABELS, stand_in=lambda text: LabelPrediction(get_topic(text), 3))
    result = certify(measurer, tmp_path, create_rows(texts), alphas=(0.01, 0.08))
    stages = {alpha: [stage.name for stage in policy.stages] for alpha, policy in result.certificate.policies.items()}
    assert "quantized" in stages[0.01]
    assert stages[0.08] == ["words"]
    assert not any("Left out" in remark for remark in result.remarks)


def test_dry_run_predicts_too_few_rows_of_a_label(tmp_path):
    measurer = FakeMeasurer(lambda text: "YES" if text in TEXTS[:30] else "NO")
    estimate = create_pipeline(measurer, ROWS, tmp_path).estimate_savings()
    assert estimate.candidate is None
    assert any("miss rate of YES needs at least 29 test rows" in remark for remark in estimate.remarks)


def test_bad_cells_are_skipped_with_their_lines(tmp_path):
    lines = ["text,patient,paid", "a,1,yes", " ,2,no", "c,,no", "d,4,yes or no", "e,5,no", "f,6,"]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    rows, remarks = read_input_rows(tmp_path / "rows.csv", ["text"], None, Columns("patient", None, "paid"))
    assert [(row.line, row.precomputed_answer) for row in rows] == [(2, "YES"), (5, None), (6, "NO"), (7, None)]
    assert remarks == [
        "Skipped 2 rows with a blank or invalid cell: line 3, 4.",
        "1 cells of paid are not labels, and were ignored: line 5.",
    ]
    with pytest.raises(SetupError, match="line 2: patient is '1'"):
        read_input_rows(tmp_path / "rows.csv", ["text"], None, Columns(None, None, "patient"))


def test_unknown_critical_label_fails_before_any_request(tmp_path):
    task = ["--task", "t", "--template", "{text}", "--labels", "a,b,c", "--url", "http://127.0.0.1:0"]
    with pytest.raises(SystemExit, match="--critical: 'd' is not a label; the labels are a, b, c"):
        main(["calibrate", "rows.csv", "--learn", *task, "--critical", "A", "--critical", "d", "--out", str(tmp_path)])

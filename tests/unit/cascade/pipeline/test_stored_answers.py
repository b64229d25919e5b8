"""Cached and precomputed answers are used only if they are the current reference's."""

import json
import random

import pytest

from deployments.cascade.calibration.pipeline.collector import CollectionError, CollectionInterruptedError
from deployments.cascade.calibration.pipeline.consistency import ConsistencyCheck, RepeatedAnswer
from deployments.cascade.calibration.pipeline.reference import PrecomputedAnswersError
from deployments.common.errors import BillingError, SetupError
from deployments.schemas.verification.fingerprint import hash_json
from tests.support.cascade.measurer import FakeMeasurer, create_pipeline, create_rows
from tests.support.topics import KEYWORDS_BY_LABEL, get_topic, make_story

LABELS = list(KEYWORDS_BY_LABEL)
TEXTS = [make_story(seed) for seed in range(450)]
ROWS = create_rows(TEXTS)


@pytest.fixture
def measurer():
    return FakeMeasurer(get_topic, LABELS)


def certify(measurer, output_directory, rows=ROWS, **options):
    measurer.calls.clear()
    return create_pipeline(measurer, rows, output_directory, **options).certify_chain()[0]


def get_next_topic(text):
    return LABELS[(LABELS.index(get_topic(text)) + 1) % len(LABELS)]


def add_noise(rate, seed):
    generator = random.Random(seed)
    return lambda text: get_next_topic(text) if generator.random() < rate else get_topic(text)


def list_answers(result):
    return [(TEXTS[row.line - 1], row.reference) for row in result.rows]


def test_rerun_pays_only_for_a_sample(measurer, tmp_path):
    first = certify(measurer, tmp_path)
    assert sorted(measurer.calls) == sorted(TEXTS)
    second = certify(measurer, tmp_path)
    assert len(measurer.calls) == 100
    assert second.certificate.id == first.certificate.id
    assert second.certificate.fingerprint.reference.snapshot == "model-a"
    assert second.remarks[-1] == (
        "This run made 100 reference calls: 0 for rows with no stored answer, 100 to check stored answers. "
        "350 more rows had a stored answer."
    )


def test_cache_of_a_changed_model_stays_discarded_after_an_interruption(measurer, tmp_path):
    certify(measurer, tmp_path)
    measurer.answer = lambda text: get_next_topic(text) if len(measurer.calls) <= 232 else BillingError("no quota")
    with pytest.raises(CollectionInterruptedError, match="no quota"):
        certify(measurer, tmp_path)
    measurer.answer = get_next_topic
    result = certify(measurer, tmp_path)
    assert all(answer == get_next_topic(text) for text, answer in list_answers(result))
    assert len(measurer.calls) == 100 + 450 - 132


@pytest.mark.parametrize("attribute", ["endpoint", "snapshot"])
def test_cache_of_another_endpoint_or_snapshot_is_not_used(measurer, tmp_path, attribute):
    certify(measurer, tmp_path)
    setattr(measurer, attribute, "other")
    result = certify(measurer, tmp_path)
    assert sorted(measurer.calls) == sorted(TEXTS)
    assert getattr(result.certificate.fingerprint.reference, attribute) == "other"


@pytest.mark.parametrize(("stored_answer", "call_count"), [(get_topic, 100), (get_next_topic, 550)])
def test_released_cache_is_used_if_the_sample_confirms_it(measurer, tmp_path, stored_answer, call_count):
    model = {"weights": "w", "tokenizer": "", "quantization": "none", "dtype": "endpoint", "template": "t"}
    fingerprint_hash = hash_json(["reference", {**model, "answer_ids": []}])[:16]
    entries = [
        {
            "prompt_hash": hash_json({"inputs": text}),
            "fingerprint": fingerprint_hash,
            "reference_decision": stored_answer(text),
            "reference_probabilities": None,
            "reference": 0.1,
        }
        for text in TEXTS
    ]
    (tmp_path / "answers.jsonl").write_text("".join(f"\n{json.dumps(entry)}" for entry in entries) + '\n{"prompt_ha')
    result = certify(measurer, tmp_path)
    assert len(measurer.calls) == call_count
    assert all(answer == get_topic(text) for text, answer in list_answers(result))


@pytest.mark.parametrize(("call_count", "snapshot"), [(40, "model-b"), (400, "model-a,model-b")])
def test_snapshot_change_during_a_calibration_is_an_error(measurer, tmp_path, call_count, snapshot):
    def answer(text):
        if len(measurer.calls) == call_count:
            measurer.snapshot = snapshot
        return get_topic(text)

    measurer.answer = answer
    with pytest.raises(CollectionError, match=f"snapshot changed from model-a to {snapshot} during the calibration"):
        certify(measurer, tmp_path)


def test_alternating_snapshots_are_all_recorded(measurer, tmp_path):
    def answer(text):
        measurer.snapshot = "model-a,model-b" if 30 < len(measurer.calls) < 300 else "model-a"
        return get_topic(text)

    measurer.answer = answer
    assert certify(measurer, tmp_path).certificate.fingerprint.reference.snapshot == "model-a,model-b"


def test_column_of_a_noisy_reference_is_accepted(measurer, tmp_path):
    measurer.answer = add_noise(0.035, seed=3)
    result = certify(measurer, tmp_path, create_rows(TEXTS, add_noise(0.035, seed=2)))
    assert len(measurer.calls) == 200
    replay = add_noise(0.035, seed=3)
    answers = [replay(text) for text in measurer.calls]
    count = sum(first != second for first, second in zip(answers[:100], answers[100:], strict=True))
    assert result.remarks[-3] == (
        f"Asked twice, the reference differs from itself on {count} of 100 rows, which rules out serving every row "
        f"at an alpha below {count / 200:g}."
    )
    assert result.remarks[-2] == "Alpha 0.01 cannot be certified on stored answers."
    assert list(result.certificate.policies) == [0.05, 0.1]


@pytest.mark.parametrize(("reference_noise", "column_noise"), [(0, 0.04), (0.03, 0.25)])
def test_column_that_differs_more_than_the_reference_is_refused(measurer, tmp_path, reference_noise, column_noise):
    measurer.answer = add_noise(reference_noise, seed=1)
    with pytest.raises(PrecomputedAnswersError, match=r"differs from itself on \d+ of .* on line \d"):
        certify(measurer, tmp_path, create_rows(TEXTS, add_noise(column_noise, seed=2)))


def test_cache_is_not_certified_for_a_reference_that_became_random(measurer, tmp_path):
    certify(measurer, tmp_path)
    measurer.answer = add_noise(0.4, seed=1)
    with pytest.raises(SetupError, match="no level can be certified on stored answers"):
        certify(measurer, tmp_path)


@pytest.mark.parametrize("noise", [0.015, 0.1, 0.5])
def test_false_rejection_rate_is_below_the_significance_level(noise):
    generator = random.Random(0)

    def draw_check():
        answers = [generator.choices("AB", [1 - noise, noise], k=3) for _ in range(100)]
        return ConsistencyCheck([RepeatedAnswer(0, *row_answers) for row_answers in answers])

    assert sum(draw_check().is_rejected for _ in range(500)) <= 5

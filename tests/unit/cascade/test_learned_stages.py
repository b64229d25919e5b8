"""Training, novelty gates and miss-rate bounds of learned stages, on a synthetic corpus."""

import hashlib
import string

import numpy as np
import pytest
import safetensors.numpy
from pydantic import ValidationError
from sklearn.feature_extraction.text import HashingVectorizer

from deployments.cascade.calibration.learn import CandidateStages, Example
from deployments.cascade.calibration.report.assessment import Assessment
from deployments.cascade.calibration.run import Run
from deployments.cascade.stages.heads import Heads
from deployments.cascade.stages.words import build_word_features, hash_word_pieces
from deployments.common.errors import BadRequestError, ContextLengthError, PromptRefusedError
from deployments.schemas.verification.certificate import Certificate, FeatureModel
from deployments.schemas.verification.fingerprint import Fingerprint, ModelFingerprint
from deployments.schemas.verification.messages import LabelPrediction

LABELS = ["a", "b", "c", "unused"]
VOCABULARY = ["".join(letters) for letters in np.random.default_rng(0).choice(list(string.ascii_lowercase), (80, 6))]
EMBEDDINGS = np.random.default_rng(1).normal(size=(80, 64)).astype(np.float32)
UNKNOWN_TEXTS = ["", "   ", "N/A", "🙂🙂", "我的卡被偷了 请帮我冻结"]


def draw_examples(random, row_count, label_shares):
    """A row has three of its label's ten words, and three of the 40 words that all labels share."""
    examples = []
    for line, label in enumerate(random.choice(list(label_shares), row_count, p=list(label_shares.values())).tolist()):
        words = [*(10 * list(label_shares).index(label) + random.integers(10, size=3)), *random.integers(40, 80, 3)]
        text = " ".join(VOCABULARY[word] for word in words)
        examples.append(Example(line, text, LabelPrediction(label), vectors={"e": EMBEDDINGS[words].mean(0)}))
    return examples


def certify_examples(training_rows, test_rows, labels, has_embedder=False):
    reference = ModelFingerprint(
        weights="w", tokenizer="", quantization="none", dtype="", template="", answer_ids=[], probes=[]
    )
    run = Run(
        task="t",
        answer_tokens=None,
        labels=labels,
        audit_rate=0.02,
        fingerprint=Fingerprint(reference=reference),
        models={"reference": {"model": "large"}},
        seconds_per_row={"reference": 10, "e": 0.1},
    )
    models = {"e": FeatureModel(max_length=9, probe=[1.0] * 64)} if has_embedder else {}
    calibration = {"delta": 0.1, "seed": 0, "rows": 0, "rows_digest": "", "rows_tested": len(test_rows)}
    return CandidateStages(training_rows, run, models, pooled=len(labels) > 2).certify(test_rows, [0.05], calibration)


@pytest.fixture(scope="module")
def result():
    rows = draw_examples(np.random.default_rng(2), 900, {"a": 0.4, "b": 0.3, "c": 0.3})
    return certify_examples(rows[:600], rows[600:], LABELS, has_embedder=True)


@pytest.mark.parametrize("bucket_count", [2**4, 2**18])
def test_word_features_match_stored_weights(bucket_count):
    texts = ["Naïf 東京", "", "a b  the same the same words"]
    options = {"analyzer": "char_wb", "ngram_range": (4, 5), "binary": True, "alternate_sign": False}
    expected = HashingVectorizer(n_features=bucket_count, dtype=np.float32, **options).transform(texts)
    assert abs(build_word_features(hash_word_pieces(texts), bucket_count) - expected).max() < 1e-7
    indices = build_word_features(hash_word_pieces(texts[:1]), 2**18).indices
    assert indices.tolist() == [51562, 79728, 90220, 164709, 173463, 240973]


def test_text_without_known_piece_is_novel_at_every_stage(result):
    heads = Heads.from_weights(result.certificate, result.weights)
    typical_vectors = np.tile(EMBEDDINGS[:10].mean(0), (len(UNKNOWN_TEXTS), 1))
    assert result.certificate.stage_names == {"words", "e"}
    for stage_name in result.certificate.stage_names:
        assert heads.predict(stage_name, UNKNOWN_TEXTS, {"e": typical_vectors}).is_novel.all()


def test_gate_flags_unfamiliar_rows_and_few_ordinary_ones(result):
    random = np.random.default_rng(3)
    heads = Heads.from_weights(result.certificate, result.weights)
    rows = draw_examples(random, 300, {"a": 0.4, "b": 0.3, "c": 0.3})
    texts = [row.text for row in rows]
    assert heads.predict("e", texts, {"e": np.array([row.vectors["e"] for row in rows])}).is_novel.mean() < 0.06
    assert heads.predict("e", texts, {"e": random.normal(size=(300, 64))}).is_novel.mean() > 0.9
    mostly_unknown = [f"{row.text.split()[0]} entirely different subject matter" for row in rows]
    assert heads.predict("words", mostly_unknown, {}).is_novel.mean() > 0.95
    assert Assessment(result, None, 0.05).coverage > 0.94


def test_gates_require_format_3(result):
    content = result.certificate.model_dump(exclude_unset=True)
    assert content["format_version"] == 3
    for change in [{"format_version": 2}, {"novelty_thresholds": {"words": 1}}]:
        with pytest.raises(ValidationError, match="novelty_thresholds"):
            Certificate.model_validate(content | change)
    changed = Certificate.model_validate(content | {"novelty_thresholds": {"words": 0, "e": 0}})
    assert changed.id != result.certificate.id
    ungated = Certificate.model_validate(content | {"format_version": 2, "novelty_thresholds": {}})
    assert not Heads.from_weights(ungated, result.weights).predict("words", UNKNOWN_TEXTS, {}).is_novel.any()


@pytest.mark.parametrize(
    ("key", "array"),
    [("words.known_pieces", np.array([2, 1], np.int32)), ("e.centroids", np.ones((3, 5), np.float16))],
)
def test_invalid_gate_arrays_are_rejected(result, key, array):
    weights = safetensors.numpy.save(safetensors.numpy.load(result.weights) | {key: array})
    content = result.certificate.model_dump(exclude_unset=True)
    content["learned"]["weights_sha256"] = hashlib.sha256(weights).hexdigest()
    with pytest.raises(BadRequestError, match=key):
        Heads.from_weights(Certificate.model_validate(content), weights)


def test_unused_label_has_no_threshold(result):
    policy = result.certificate.policies[0.05]
    assert all(set(stage.thresholds) == {"a", "b", "c"} for stage in policy.stages)
    assert policy.max_miss_rates == dict.fromkeys("abc", 1 / 3)


@pytest.mark.parametrize(
    ("error", "expected_limit"), [(ContextLengthError("too long"), 4), (PromptRefusedError("filtered"), 41)]
)
def test_only_length_refusal_lowers_character_limit(error, expected_limit):
    rows = [Example(line, label * 4, LabelPrediction(label)) for line, label in enumerate("abc" * 100)]
    rows[0].text = "a" * 41
    rows[1] = Example(1, "short", LabelPrediction(error=error))
    assert certify_examples(rows[:200], rows[200:], LABELS).certificate.learned.max_characters == expected_limit


def test_one_short_length_refusal_does_not_lower_character_limit():
    rows = [Example(line, label * 40, LabelPrediction(label)) for line, label in enumerate("abc" * 100)]
    rows[1] = Example(1, "short", LabelPrediction(error=ContextLengthError("too long")))
    assert certify_examples(rows[:200], rows[200:], LABELS).certificate.learned.max_characters == 40


def test_rare_label_is_caught():
    random = np.random.default_rng(4)
    rows = draw_examples(random, 3000, {"no": 0.96, "yes": 0.04})
    for row in rows:  # a third of the rare rows have two words of the common label, and one of their own
        if row.reference.decision == "yes" and random.random() < 1 / 3:
            row.text = " ".join([*random.choice(VOCABULARY[:10], 2), *row.text.split()[2:]])
    result = certify_examples(rows[:1500], rows[1500:], ["no", "yes"])
    assessment = Assessment(result, None, 0.05)
    assert assessment.policy.max_miss_rates == {"no": 0.1, "yes": 0.1}
    assert max(statistics.miss_rate for statistics in assessment.compute_label_statistics()) < 0.1
    assert assessment.coverage > 0.7


def test_label_shares_cover_all_rows_and_shortfall_is_explained():
    random = np.random.default_rng(5)
    training_rows = draw_examples(random, 100, {"no": 0, "yes": 1}) + draw_examples(random, 200, {"no": 1})
    result = certify_examples(training_rows, draw_examples(random, 100, {"no": 1}), ["no", "yes"])
    assessment = Assessment(result, None, 0.05)
    assert "no on 75.0% of the rows" in assessment.format_label_shares()
    assert not result.certificate.stage_names
    assert "yes needs at least 29 test rows" in assessment.format_miss_rate_notes()[0]

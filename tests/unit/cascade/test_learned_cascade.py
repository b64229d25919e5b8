"""Serving learned chains, with fake models and a real ledger."""

import hashlib
import sqlite3
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from deployments.cascade.audit.ledger import Ledger
from deployments.cascade.calibration.learn import CandidateStages, Example
from deployments.cascade.calibration.run import Run, Sample
from deployments.cascade.loading import load_certificate
from deployments.cascade.status import list_task_statuses
from deployments.common.errors import BadRequestError, ContextLengthError
from deployments.config.models.verifier import VerifierConfig
from deployments.schemas.verification.certificate import MAX_WEIGHT_BYTES, Certificate, FeatureModel
from deployments.schemas.verification.fingerprint import Fingerprint
from deployments.schemas.verification.messages import LabelPrediction
from tests.support.cascade.colors import (
    FINGERPRINT,
    LABELS,
    TASK,
    FakeModels,
    embed_text,
    get_label,
    make_text,
    verify_texts,
)
from tests.support.cascade.verifier import build_router


def certify_learned_chain(pooled=True, start=0):
    """Train and certify a chain on 3,000 rows of the colors task."""
    rows = [
        Example(n, make_text(n), LabelPrediction(get_label(make_text(n))), vectors={"e": embed_text(make_text(n))})
        for n in range(start, start + 3000)
    ]
    np.random.default_rng(0).shuffle(rows)
    run = Run(
        task="t",
        answer_tokens=None,
        labels=LABELS,
        definition=TASK,
        audit_rate=0.02,
        fingerprint=Fingerprint(reference=FINGERPRINT.bind_task(TASK)),
        models={"reference": {"model": "big"}},
        seconds_per_row={"reference": 1, "e": 0.3},
    )
    stand_ins = CandidateStages(
        rows[:2000], run, {"e": FeatureModel(max_length=9, probe=embed_text("probe").tolist())}, pooled
    )
    names = [row.text for row in rows]
    return stand_ins.certify(rows[2000:], [0.05], Sample.from_rows(names, names, [], None).metadata)


@pytest.fixture(scope="module")
def result():
    return certify_learned_chain()


async def start_cascade(state_directory, result, rate=0):
    """Return a cascade and its fake models. Load the certificate of `result` unless that is None."""
    config = VerifierConfig(reference={"model": "big"}, audit={"rate": rate, "max_backlog": 999})
    models = FakeModels()
    router = build_router(Ledger(state_directory, {"v": config}), config, reference=models, embedder=models)
    cascade = router.cascades["v"]
    if result:
        await load_certificate(cascade, "t", result.certificate, result.weights)
    return cascade, models


async def test_serving_matches_calibration_after_restart(tmp_path, result):
    policy = result.certificate.policies[0.05]
    assert [stage.name for stage in policy.stages] == ["words", "e"]
    await start_cascade(tmp_path, result)
    cascade, models = await start_cascade(tmp_path, None)
    verdicts = await verify_texts(cascade, [make_text(row.line) for row in result.rows])
    stages = [None if verdict["escalate"] else verdict["stand_in"] for verdict in verdicts]
    assert stages == [row.find_serving_stage(policy) for row in result.rows]
    assert {verdict["served_by"] for verdict in verdicts} <= {"learned", "reference"}
    assert len(models.embedded_texts) == 1000 - stages.count("words")
    assert len(models.scored_prompts) == stages.count(None)


async def test_unavailable_or_stale_stage_escalates_only_its_rows(tmp_path, result):
    cascade, models = await start_cascade(tmp_path, result)
    texts = [make_text(9001), make_text(9002)]
    models.embedder_down = True
    assert [verdict["reason"] for verdict in await verify_texts(cascade, texts)] == [None, "stand_in_unavailable"]
    models.embedder_down = False
    models.vector_offset = 0.1
    assert [verdict["reason"] for verdict in await verify_texts(cascade, texts)] == [None, "stale_certificate"]
    assert "e is not the model" in (await list_task_statuses(cascade))[0]["detail"]
    with pytest.raises(BadRequestError, match="stale"):
        await load_certificate(cascade, "t", result.certificate, result.weights)
    models.vector_offset = 0
    assert [verdict["reason"] for verdict in await verify_texts(cascade, texts)] == [None, None]
    assert (await list_task_statuses(cascade))[0]["status"] == "in_force"


@pytest.mark.parametrize(("pooled", "stopped"), [(True, [True] * 3), (False, [False, False, True])])
async def test_alarm_stops_all_labels_only_if_pooled(tmp_path, pooled, stopped):
    cascade, models = await start_cascade(tmp_path, certify_learned_chain(pooled), rate=1)
    await verify_texts(cascade, [make_text(n) for n in range(9001, 9200, 2)])
    [status] = await list_task_statuses(cascade)
    assert status["status"] == "in_force"  # an agreement on the label `lost` must not count as a lost audit
    models.get_label = lambda words: "red" if "lost" in words else get_label(words)
    await verify_texts(cascade, [make_text(n) for n in range(9201, 9500, 2)])
    texts = [make_text(9603), make_text(9601), make_text(9605)]
    assert [verdict["reason"] == "drift" for verdict in await verify_texts(cascade, texts)] == stopped
    recalibrated = certify_learned_chain(not pooled, start=3)  # mostly the same rows, under the other kind of bound
    assert (await load_certificate(cascade, "t", recalibrated.certificate, recalibrated.weights))["status"] == "drift"


async def test_audit_rejected_by_reference_counts_as_disagreement(tmp_path, result):
    cascade, _ = await start_cascade(tmp_path, result, rate=1)
    verdict, error = await verify_texts(cascade, [make_text(9001), make_text(9001) + "!" * 50])
    assert verdict["served_by"] == "learned" and isinstance(error, ContextLengthError)
    assert [verdict["reason"] for verdict in await verify_texts(cascade, [make_text(9007), "red 000003!"])] == [
        None,
        None,
    ]
    bound = (await list_task_statuses(cascade))[0]["levels"][0]["bounds"]["*"]
    assert (bound["audits"], bound["disagreements"]) == (3, 1)


async def test_invalid_weights_are_rejected(tmp_path, result):
    cascade, _ = await start_cascade(tmp_path, None)
    arrays = safetensors.numpy.load(result.weights)

    def build_matching_certificate(weights):
        """Return a certificate whose hash matches `weights`, and `weights`."""
        content = result.certificate.model_dump(exclude_unset=True)
        content["learned"]["weights_sha256"] = hashlib.sha256(weights).hexdigest()
        return Certificate.model_validate(content), weights

    for certificate, weights, message in [
        (result.certificate, None, "damaged"),
        (result.certificate, result.weights[:-1], "damaged"),
        (*build_matching_certificate(bytes(MAX_WEIGHT_BYTES + 1)), "over the limit"),
        (*build_matching_certificate(b"\x80\x04pickle"), "no safetensors"),
        (
            *build_matching_certificate(safetensors.numpy.save({**arrays, "e.bias": arrays["e.bias"] * np.nan})),
            "head e",
        ),
        (
            *build_matching_certificate(safetensors.numpy.save({**arrays, "words.weight": np.zeros((8, 2))})),
            "head words",
        ),
    ]:
        with pytest.raises(BadRequestError, match=message):
            await load_certificate(cascade, "t", certificate, weights)
    assert await list_task_statuses(cascade) == []


async def test_corrupt_stored_weights_are_stale_until_reloaded(tmp_path, result):
    await start_cascade(tmp_path, result)
    with sqlite3.connect(tmp_path / "audit.sqlite3") as store:
        store.execute("UPDATE weights SET content = zeroblob(99)")
    cascade, _ = await start_cascade(tmp_path, None)
    assert (await verify_texts(cascade, [make_text(9001)]))[0]["reason"] == "stale_certificate"
    [status] = await list_task_statuses(cascade)
    assert status["status"] == "stale_certificate" and "load it again" in status["detail"]
    assert (await load_certificate(cascade, "t", result.certificate, result.weights))["status"] == "in_force"
    assert (await verify_texts(cascade, [make_text(9001)]))[0]["served_by"] == "learned"


async def test_prompt_too_long_for_quantized_stage_escalates(tmp_path):
    config = VerifierConfig(stand_in={"model": "small"}, reference={"model": "big"}, audit={"rate": 0})
    reference = FakeModels()

    async def score_without_length_limit(prompts, _definitions=None, _thresholds=None):
        return await reference.score_prompts(
            [prompt.model_copy(update={"fields": {"text": make_text(1)}}) for prompt in prompts]
        )

    lenient_reference = SimpleNamespace(
        score_prompts=score_without_length_limit, get_fingerprint=reference.get_fingerprint
    )
    cascade = build_router(Ledger(tmp_path, {"v": config}), config, FakeModels(), lenient_reference).cascades["v"]
    chain = {"stages": [{"name": "quantized", "thresholds": dict.fromkeys(LABELS, 1)}]}
    fingerprint = Fingerprint(stand_in=FINGERPRINT.bind_task(TASK), reference=FINGERPRINT.bind_task(TASK))
    content = {"format_version": 2, "labels": LABELS, "definition": TASK, "fingerprint": fingerprint}
    await load_certificate(cascade, "t", Certificate(**content, alpha={"0.05": {"chain": chain}}))
    verdicts = await verify_texts(cascade, [make_text(1), "too long!", make_text(3)])
    assert [verdict["served_by"] for verdict in verdicts] == ["quantized", "reference", "quantized"]

"""Thresholds and staleness of a published certificate."""

import math

import pytest

from deployments.cascade.audit.ledger import Ledger
from deployments.cascade.staleness import get_stale_reason
from deployments.schemas.verification.certificate import Certificate
from tests.support.cascade.verifier import (
    CERTIFICATE,
    FakeScorer,
    build_fingerprint,
    build_prompt,
    build_router,
    build_verifier_config,
)
from tests.support.checkpoints import build_published_thresholds


@pytest.mark.parametrize(
    ("signed_margin", "alpha", "decision", "reason"),
    [
        (0.0625, 0.05, "YES", None),
        (-0.0625, 0.05, "NO", "below_threshold"),
        (0.0, 0.1, "YES", None),
        (99, 0.01, "YES", "below_threshold"),
        (math.nan, 0.1, None, "non_finite"),
        (-math.inf, 0.1, None, "non_finite"),
    ],
)
async def test_margin_is_compared_with_its_threshold(tmp_path, signed_margin, alpha, decision, reason):
    config = build_verifier_config(audit={"rate": 0})
    stand_in = FakeScorer(config, lambda _: signed_margin, "nf4")
    router = build_router(Ledger(tmp_path, {"v": config}), config, stand_in, FakeScorer(config, lambda _: 1))
    [verdict] = await router.verify_prompts([build_prompt("a", task="published", alpha=alpha)], None)
    assert (verdict["stand_in_decision"], verdict["reason"]) == (decision, reason)


def test_published_file_is_checked_against_its_metadata():
    running = {"stand_in": build_fingerprint("nf4"), "reference": build_fingerprint()}

    def get_reason(config=None, certificate=CERTIFICATE, **changes):
        return get_stale_reason(certificate, "published", config or build_verifier_config(), **running | changes)

    assert get_reason() is None
    assert "NF4" in get_reason(stand_in=build_fingerprint("int8"))
    assert "bfloat16" in get_reason(reference=build_fingerprint(dtype="float32"))
    assert "base/model" in get_reason(build_verifier_config(reference={"model": "other/model"}))
    assert "answer tokens" in get_reason(build_verifier_config(answers={"positive": "Yes"}))
    assert "template" in get_reason(build_verifier_config(tasks={"published": {"template": "{a}"}}))
    assert "named in the task's config" in get_reason(build_verifier_config(None))
    unfingerprinted = Certificate.model_validate({**build_published_thresholds("base/model"), "format_version": 1})
    assert unfingerprinted.id in get_reason(certificate=unfingerprinted)
    assert get_reason(build_verifier_config(accept_unfingerprinted=[unfingerprinted.id]), unfingerprinted) is None

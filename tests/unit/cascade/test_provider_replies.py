"""Labels, snapshots and malformed bodies in an endpoint's replies."""

import json
import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.cascade.reference.label_parser import parse_label
from deployments.cascade.reference.provider_reply import classify_response
from deployments.cascade.reference.snapshot_tracker import SnapshotTracker
from deployments.schemas.verification.fingerprint import ModelFingerprint
from deployments.schemas.verification.snapshots import merge_snapshots

LABELS = [".NET", "NET", "A", "A*", "etc.", "Card", "card lost", "1", "2.50", "*", "**"]
STORED_FINGERPRINT = {
    "weights": "w",
    "tokenizer": "",
    "quantization": "none",
    "dtype": "endpoint",
    "template": "t",
    "answer_ids": [],
    "probes": [],
}


def build_fingerprint(*models):
    tracker = SnapshotTracker()
    for model in models:
        tracker.record_reply(model)
    return ModelFingerprint(**STORED_FINGERPRINT, snapshot=tracker.get_snapshot())


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("**.NET**", ".NET"),
        ("**NET**", "NET"),
        ("`.net`.", ".NET"),
        ("**.NET", None),
        ("**A**", "A"),
        ("**A***", "A*"),
        ('"etc."', "etc."),
        ('"CARD LOST".', "card lost"),
        ('"Card', "Card"),
        ("**", "**"),
        ("1", "1"),
        ('{"label": 1}', "1"),
        ('{"label": 2.50}', "2.50"),
        ("```\nCard\n```", "Card"),
        ("```Card```", "Card"),
        ('<think>NET?</think>\n```json\n{"label": "Card"}\n```', "Card"),
        ("```NET\nCard\n```", None),
        ("<think>Card", None),
        ("<think>Card</think>", None),
        ("not Card", None),
        ("Card or card lost", None),
        ('{"other": "Card"}', None),
        ("", None),
    ],
)
def test_parse_label(reply, expected):
    assert parse_label(reply, LABELS) == expected


def test_truncated_reply_is_not_read_as_shorter_label():
    assert parse_label("Card", LABELS, is_truncated=True) is None
    assert parse_label('{"label": "Card"}', LABELS, is_truncated=True) == "Card"
    assert parse_label("NET", LABELS, is_truncated=True) == "NET"


@pytest.mark.parametrize("unit", ["<think>", "```", "*", " ", ".", "[", "9", "context "])
def test_long_reply_is_parsed_in_linear_time(unit):
    text = unit * 300_000
    start_time = time.process_time()
    assert parse_label(text + "x", LABELS) is None
    classify_response(400, {}, json.dumps({"error": {"message": text, "code": text}}).encode(), [text[:5000] + "x"])
    assert time.process_time() - start_time < 1


KEYS = "error choices message content code param finish_reason detail details retryDelay metadata raw text".split()  # noqa: SIM905
JSON_VALUES = st.recursive(
    st.none() | st.integers(-1, 600) | st.sampled_from(["", "error", "nan", "temperature", "429"]),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.sampled_from(KEYS), children, max_size=4),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from([200, 400, 429]), JSON_VALUES, st.sampled_from(["", "nan", "inf", "-1", "soon", "2"]))
def test_any_json_body_is_classified(status, body, retry_after):
    reply = classify_response(status, {"retry-after": retry_after}, json.dumps(body).encode())
    assert reply.summary.startswith("HTTP ") and 0 <= reply.retry_after_s <= 429


def test_stored_fingerprint_keeps_its_dump_and_stays_valid():
    stored = ModelFingerprint(**STORED_FINGERPRINT)
    current = stored.model_copy(update={"endpoint": "hash", "snapshot": "big"})
    assert stored.model_dump() == json.loads(stored.model_dump_json()) == STORED_FINGERPRINT
    assert stored.get_exact_fields() == current.get_exact_fields()
    assert stored.describe_change(current) is None and current.describe_change(stored) is None
    assert ModelFingerprint.model_validate_json(current.model_dump_json()) == current


@pytest.mark.parametrize(
    ("baseline_models", "current_models", "is_stale"),
    [
        (["gpt-4o-2024-08-06"], ["openai/GPT-4o-20240806"], False),
        (["gpt-4o-2024-08-06"], ["gpt-4o"], False),
        (["gpt-4o"], ["gpt-4o-2024-08-06"], False),
        (["models/gemini-2.5-flash"], ["gemini-2.5-flash"], False),
        (["/models/Qwen3-8B.gguf"], ["qwen3:8b"], False),
        (["big-2026-01-01", "big-2026-06-01"], ["big-2026-06-01"], False),
        (["big-2026-01-01"], ["big-2026-01-01", "big-2026-06-01", "big-2026-01-01"], True),
        (["gpt-4o", "gpt-4o-2024-08-06"], ["gpt-4o-2024-11-20"], True),
        (["gpt-4o"], ["gpt-4o-mini"], True),
        (["claude-opus-4"], ["claude-opus-4-1"], True),
    ],
)
def test_only_new_snapshot_is_a_difference(baseline_models, current_models, is_stale):
    difference = build_fingerprint(*baseline_models).describe_change(build_fingerprint(*current_models))
    assert (difference is not None) == is_stale


def test_replaced_snapshot_expires():
    assert build_fingerprint(*["old"] * 500, *["new"] * 200).snapshot == "new"


@pytest.mark.parametrize("rare_share", [0.5, 0.05, 0.002])
def test_alternating_snapshots_do_not_flap(rare_share):
    generator = random.Random(0)
    tracker = SnapshotTracker()
    snapshots = []
    for _ in range(10_000):
        tracker.record_reply("rare" if generator.random() < rare_share else "common")
        if not snapshots or snapshots[-1] != tracker.get_snapshot():
            snapshots.append(tracker.get_snapshot())
    assert snapshots[-1] == "common,rare" and len(snapshots) <= 4


def test_merge_snapshots_returns_union():
    assert merge_snapshots("b,c", None, "a,b") == "a,b,c"
    assert merge_snapshots(None) is None

"""`EndpointReference` against the loopback mock."""

import asyncio
import time
from unittest.mock import AsyncMock

import pytest

from deployments.cascade.reference import call_registry, chat_client
from deployments.cascade.reference.endpoint import EndpointReference
from deployments.cascade.tasks import TaskRegistry
from deployments.common.context import start_request
from deployments.common.errors import PERMANENT_ITEM_ERROR_CODES
from deployments.config.models.verifier import VerifierConfig
from deployments.operations.inspection import Inspection
from deployments.schemas.verification.messages import Prompt
from deployments.schemas.verification.task import TaskDefinition
from tests.support import fakes
from tests.support.endpoint import Endpoint
from tests.support.provider_behaviors import (
    BEHAVIORS,
    BEHAVIORS_BY_NAME,
    DECISION,
    PROMPT,
    Behavior,
    build_error,
)

TASKS = TaskRegistry(VerifierConfig(reference={"model": "big"}, tasks={"plain": {}}), {})
TASKS.define_task("cards", TaskDefinition(template="{Story text} Which?", labels=["Card", "card lost"]))
TASKS.define_task("frameworks", TaskDefinition(template="{Story text} Which?", labels=["Card", ".NET", "NET"]))


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(chat_client, "_BACKOFF", lambda retry_state: 0.005)


@pytest.fixture
def endpoint():
    with Endpoint(lambda prompt: "Card") as mock:
        yield mock


def create_reference(endpoint, **options):
    config = VerifierConfig(reference={"endpoint": endpoint.url, "model": "big", **options}, tasks={"plain": {}})
    return EndpointReference(config.reference, config, lambda *_: None, AsyncMock())


def build_prompts(texts, task="cards"):
    return [Prompt(task=task, fields={"Story text": text}) for text in texts]


async def fetch_predictions(reference, *texts, task="cards", deadline_s=30):
    start_request(deadline_s)
    return await reference.predict(build_prompts(texts, task), TASKS)


async def fetch_outcomes(reference, *texts, **options):
    return [get_outcome(prediction) for prediction in await fetch_predictions(reference, *texts, **options)]


def get_outcome(prediction):
    assert (prediction.decision is None) != (prediction.error is None)
    return prediction.decision or prediction.error.code


def extract_text(prompt):
    return prompt.partition(" Which?")[0]


async def wait_until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_request_constrains_answer_to_labels(endpoint, monkeypatch):
    monkeypatch.setenv("KEY", "s3cret")
    endpoint.answer = extract_text
    reference = create_reference(endpoint, api_key_env="KEY", extra_body={"temperature": None, "seed": 1})
    predictions = await fetch_predictions(reference, "Card", "Card")
    assert [(prediction.decision, prediction.call_count) for prediction in predictions] == [("Card", 1), ("Card", 0)]
    [call] = endpoint.calls
    assert (call["path"], call["headers"]["authorization"]) == ("/v1/chat/completions", "Bearer s3cret")
    expected_prompt = "Card Which?\nOPTIONS:\n- Card\n- card lost\nAnswer with the option only."
    assert call["messages"] == [{"role": "user", "content": expected_prompt}]
    assert call["response_format"]["json_schema"]["schema"]["properties"]["label"]["enum"] == ["Card", "card lost"]
    assert call["seed"] == 1 and "temperature" not in call
    assert (await reference.predict([Prompt(task="plain", inputs="no")], TASKS))[0].decision == "NO"

    monkeypatch.delenv("KEY")
    [prediction] = await fetch_predictions(reference, "Card")
    assert "KEY is not set" in str(prediction.error) and prediction.call_count == 0
    assert reference.state.name == "down"


@pytest.mark.parametrize("behavior", BEHAVIORS, ids=lambda behavior: behavior.name)
async def test_provider_behavior_has_expected_outcome(endpoint, behavior):
    def select_behavior(prompt, attempt_index):
        is_selected = {"account": True, "call": attempt_index == 0, "prompt": "private" in prompt, "field": False}
        return behavior if is_selected[behavior.scope] else None

    endpoint.select_behavior = select_behavior
    endpoint.field_behaviors = [behavior] if behavior.scope == "field" else []
    endpoint.slow_reply_s = 0.01
    reference = create_reference(endpoint, concurrency=1)
    predictions = await fetch_predictions(reference, "private", "other")

    expected = "Card" if behavior.expected_outcome == DECISION else behavior.expected_outcome
    assert list(map(get_outcome, predictions)) == [expected, expected if behavior.scope == "account" else "Card"]
    expected_call_counts = {"field": [2, 1], "call": [2, 2], "prompt": [1, 1], "account": [1, 1]}[behavior.scope]
    assert [prediction.call_count for prediction in predictions] == expected_call_counts
    assert endpoint.call_count == sum(expected_call_counts)
    assert "private" not in str(predictions[0].error)
    assert reference.state.name == ("down" if behavior.scope == "account" else "ready")


@pytest.mark.parametrize("seed", [0, 1])
async def test_mixed_behaviors_bill_each_prompt_at_most_once(endpoint, seed):
    endpoint.mix_behaviors(seed, transient_rate=0.1, permanent_rate=0.4)
    endpoint.slow_reply_s = 0.6
    reference = create_reference(endpoint, concurrency=32, timeout_s=0.5)
    pending_texts = [f"row {index}" for index in range(150)]
    outcomes = {}
    reported_call_count = 0
    for _ in range(10):
        for text, prediction in zip(pending_texts, await fetch_predictions(reference, *pending_texts), strict=True):
            reported_call_count += prediction.call_count
            if prediction.decision or prediction.error.code in PERMANENT_ITEM_ERROR_CODES:
                outcomes[text] = DECISION if prediction.decision == "Card" else get_outcome(prediction)
        pending_texts = [text for text in pending_texts if text not in outcomes]

    prompts = {call["messages"][0]["content"] for call in endpoint.calls}
    assert outcomes == {extract_text(prompt): endpoint.get_expected_outcome(prompt) for prompt in prompts}
    assert len(outcomes) == 150 and len(set(outcomes.values())) == 4
    assert set(endpoint.billed_counts.values()) == {1}
    assert reported_call_count == endpoint.call_count


async def test_longest_label_is_read_without_response_format(endpoint):
    endpoint.answer = extract_text
    endpoint.supports_response_format = False
    outcomes = await fetch_outcomes(create_reference(endpoint), "**.NET**", "net.", "not NET", task="frameworks")
    assert outcomes == [".NET", "NET", "no_label"]


async def test_retry_after_delays_every_call_and_concurrency_is_bounded(endpoint):
    endpoint.delay_s = 0.05
    endpoint.fault = {1: (429, {"retry-after": 0.5}), 5: (500, {})}.get
    assert await fetch_outcomes(create_reference(endpoint, concurrency=2), *"abcdef") == ["Card"] * 6
    assert endpoint.max_concurrency == 2 and len(endpoint.answered) == 6
    assert endpoint.calls[3]["at"] - endpoint.calls[0]["at"] >= 0.5


@pytest.mark.parametrize("retry_after", ["86400", "Fri, 01 Jan 2100 00:00:00 GMT"])
async def test_long_retry_after_is_capped(endpoint, monkeypatch, retry_after):
    assert chat_client._MAX_HOLD_S <= 60
    monkeypatch.setattr(chat_client, "_MAX_HOLD_S", 0.2)
    endpoint.fault = {1: (429, {"retry-after": retry_after})}.get
    assert await fetch_outcomes(create_reference(endpoint), "a") == ["Card"]
    assert endpoint.calls[1]["at"] - endpoint.calls[0]["at"] >= 0.2


async def test_long_retry_after_delays_only_its_own_call(endpoint):
    endpoint.fault = {1: (429, {"retry-after": 86400})}.get
    reference = create_reference(endpoint)
    assert await fetch_outcomes(reference, "a", deadline_s=0.5) == ["overloaded"]
    assert await fetch_outcomes(reference, "b") == ["Card"]


async def test_hold_beyond_deadline_is_reported_as_overloaded(endpoint):
    endpoint.fault = {1: (429, {"retry-after": 30})}.get
    assert await fetch_outcomes(create_reference(endpoint, concurrency=1), "a", "b", deadline_s=1) == ["overloaded"] * 2
    assert endpoint.call_count == 1


async def test_transient_400_that_quotes_field_names_drops_no_field(endpoint):
    endpoint.select_behavior = lambda _, attempt_index: None if attempt_index else BEHAVIORS_BY_NAME["transient_400"]
    text = 'The "temperature" and the response_format are unsupported,\nflagged and too long'
    assert await fetch_outcomes(create_reference(endpoint), text) == ["Card"]
    assert ["temperature" in call and "response_format" in call for call in endpoint.calls] == [True, True]


async def test_rejected_schema_affects_only_its_own_task(endpoint):
    reference = create_reference(endpoint)
    endpoint.field_behaviors = [BEHAVIORS_BY_NAME["gemini_schema_size"]]
    assert await fetch_outcomes(reference, "a", task="frameworks") == ["Card"]
    endpoint.field_behaviors = []
    await fetch_outcomes(reference, "b", task="frameworks")
    await fetch_outcomes(reference, "c", task="cards")
    assert ["response_format" in call for call in endpoint.calls] == [True, False, False, True]


async def test_configured_field_is_not_dropped_and_error_shows_code_and_param(endpoint):
    endpoint.field_behaviors = [BEHAVIORS_BY_NAME["openai_temperature"]]
    [prediction] = await fetch_predictions(create_reference(endpoint, extra_body={"temperature": 0.2}), "a")
    assert "HTTP 400 (code=unsupported_value, param=temperature)" in str(prediction.error)
    assert {call["temperature"] for call in endpoint.calls} == {0.2}


async def test_error_omits_prompt_and_key(endpoint, monkeypatch):
    monkeypatch.setenv("KEY", "0123456789abcdef")
    behavior = Behavior("echo", "account", "", 401, build_error(PROMPT, code="0123456789abcdef", param=PROMPT))
    endpoint.select_behavior = lambda *_: behavior
    [prediction] = await fetch_predictions(create_reference(endpoint, api_key_env="KEY"), "private")
    assert str(prediction.error) == "authentication failed (check the key in api_key_env): HTTP 401"


@pytest.mark.parametrize(
    ("status", "code", "message", "call_count"),
    [
        (503, "model_unavailable", "HTTP 503", 6),
        (429, "overloaded", "rate-limited", 6),
        (400, "model_unavailable", "check model and extra_body", 2),
        (404, "model_unavailable", "check endpoint and model", 1),
        (302, "model_unavailable", "HTTP 302", 1),
    ],
)
async def test_persistent_failure_affects_only_its_item(endpoint, status, code, message, call_count):
    endpoint.fault = lambda call_number: call_number > 1 and (status, {"location": "/elsewhere"})
    success, failure = await fetch_predictions(create_reference(endpoint, concurrency=1), "one", "private")
    assert (success.decision, failure.error.code, failure.call_count) == ("Card", code, call_count)
    assert message in str(failure.error) and "private" not in str(failure.error)


async def test_refused_connection_is_not_counted_as_call():
    with Endpoint(lambda prompt: "Card") as stopped_endpoint:
        reference = create_reference(stopped_endpoint)
    [prediction] = await fetch_predictions(reference, "a")
    assert "ConnectError" in str(prediction.error) and prediction.call_count == 0


async def test_oversized_response_is_not_parsed(endpoint, monkeypatch):
    monkeypatch.setattr(chat_client, "_MAX_RESPONSE_BYTES", 1000)
    endpoint.answer = lambda prompt: "Card" + " " * 1_000_000
    assert await fetch_outcomes(create_reference(endpoint), "a") == ["model_unavailable"]


async def test_delivered_prediction_is_not_cached(endpoint):
    endpoint.answer = lambda prompt: "Card" if prompt.startswith("a") else "neither"
    reference = create_reference(endpoint)
    assert await fetch_outcomes(reference, "a", "b") == ["Card", "no_label"]
    endpoint.answer = lambda prompt: "card lost"
    assert await fetch_outcomes(reference, "a", "b") == ["card lost"] * 2


async def test_retained_predictions_are_not_billed_again(endpoint):
    endpoint.fault = {2: (404, {})}.get
    reference = create_reference(endpoint, concurrency=1)
    predictions = await fetch_predictions(reference, "a", "b")
    reference.retain_predictions(build_prompts("ab"), predictions, TASKS)
    predictions = await fetch_predictions(reference, "a", "b")
    assert [(prediction.decision, prediction.call_count) for prediction in predictions] == [("Card", 0), ("Card", 1)]


async def test_retained_predictions_are_bounded(endpoint, monkeypatch):
    monkeypatch.setattr(call_registry, "_MAX_IDLE_CALLS", 2)
    reference = create_reference(endpoint)
    reference.retain_predictions(build_prompts("abc"), await fetch_predictions(reference, *"abc"), TASKS)
    assert [prediction.call_count for prediction in await fetch_predictions(reference, *"abc")] == [1, 0, 0]
    assert not reference._calls._active_calls and not reference._calls._idle_calls


async def test_disconnect_keeps_billed_results_and_cancels_queued_calls(endpoint):
    endpoint.answer = extract_text
    endpoint.delay_s = 0.3
    reference = create_reference(endpoint, concurrency=2)
    request = asyncio.create_task(fetch_predictions(reference, "Card", "neither", "card lost"))
    await wait_until(lambda: endpoint.call_count == 2)
    request.cancel()
    await wait_until(lambda: not reference._calls._active_calls)
    assert endpoint.call_count == 2

    endpoint.delay_s = 0
    predictions = await fetch_predictions(reference, "Card", "neither", "card lost")
    assert list(map(get_outcome, predictions)) == ["Card", "no_label", "card lost"]
    assert sum(prediction.call_count for prediction in predictions) == endpoint.call_count == 3


async def test_reply_slower_than_timeout_is_billed_once(endpoint):
    endpoint.delay_s = 0.7
    assert await fetch_outcomes(create_reference(endpoint, timeout_s=0.4), "a") == ["Card"]
    assert endpoint.call_count == 1


async def test_retry_joins_slow_call(endpoint):
    endpoint.delay_s = 0.7
    reference = create_reference(endpoint)
    predictions = await fetch_predictions(reference, "a", deadline_s=0.4)
    assert get_outcome(predictions[0]) == "deadline_exceeded"
    while not predictions[-1].decision and len(predictions) < 5:
        predictions += await fetch_predictions(reference, "a")
    assert predictions[-1].decision == "Card"
    assert sum(prediction.call_count for prediction in predictions) == endpoint.call_count == 1


async def test_aborted_request_is_sent_only_once_more(endpoint, monkeypatch):
    monkeypatch.setattr(chat_client, "ABORT_TIMEOUT_FACTOR", 1.5)
    endpoint.delay_s = 5
    reference = create_reference(endpoint, timeout_s=0.2)
    start_time = time.monotonic()
    for _ in range(8):
        assert await fetch_outcomes(reference, "a") == ["deadline_exceeded"]
    assert endpoint.call_count == 2 and time.monotonic() - start_time < 4


async def test_billing_error_shows_in_health_until_next_completion(endpoint):
    endpoint.select_behavior = lambda _, attempt_index: None if attempt_index else BEHAVIORS_BY_NAME["openai_quota"]
    reference = create_reference(endpoint)
    models = {"verifier": VerifierConfig(reference={"endpoint": endpoint.url, "model": "big"})}
    inspection = Inspection(fakes.build_registry(models, {}), {"reference": reference})
    assert await fetch_outcomes(reference, "a") == ["insufficient_quota"]
    state = inspection.get_states()["reference"]
    assert state.name == "down" and "billing" in state.reason
    assert await fetch_outcomes(reference, "a") == ["Card"]
    assert inspection.get_states()["reference"].name == "ready"


async def test_fingerprint_detects_changed_url_and_snapshot(endpoint):
    reference = create_reference(endpoint)
    assert (await reference.fetch_fingerprint("plain", TASKS)).snapshot is None
    await fetch_predictions(reference, "a")
    baseline = await reference.fetch_fingerprint("plain", TASKS)

    endpoint.model = "vendor/Mock-20260101"
    await fetch_predictions(reference, "a")
    assert baseline.describe_change(await reference.fetch_fingerprint("plain", TASKS)) is None
    endpoint.model = "mock-2026-06-01"
    await fetch_predictions(reference, "a")
    assert "snapshot" in baseline.describe_change(await reference.fetch_fingerprint("plain", TASKS))

    url = endpoint.url
    for other_url, expected in [(f"{url}/chat/completions?key=1", None), (f"{url}/other", "endpoint")]:
        endpoint.url = other_url
        assert baseline.describe_change(await create_reference(endpoint).fetch_fingerprint("plain", TASKS)) == expected

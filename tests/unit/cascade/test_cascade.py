"""The verification path and its audit, with fake models and a real ledger."""

import asyncio
import math
import random
import time

import pytest

from deployments.cascade.audit import snapshot_cache
from deployments.cascade.audit.ledger import Ledger
from deployments.cascade.audit.snapshot import MAX_SNAPSHOT_AGE_S
from deployments.cascade.loading import load_certificate
from deployments.cascade.measurement import measure_prompts
from deployments.cli.load import check_load_status
from deployments.common.errors import ContextLengthError, OverloadedError, SetupError, UnavailableError
from deployments.schemas.verification.certificate import Certificate
from deployments.schemas.verification.messages import MeasureRequest, VerifyMany
from tests.support.cascade.verifier import (
    CERTIFICATE,
    CountingLedger,
    FakeScorer,
    build_prompt,
    build_router,
    build_verifier_config,
)
from tests.support.checkpoints import build_published_thresholds
from tests.support.endpoint import Endpoint
from tests.support.provider_behaviors import BEHAVIORS_BY_NAME


def build_certificate(max_miss_rates=None, model="base/model", **thresholds):
    content = build_published_thresholds(model, **thresholds)
    content["alpha"]["0.05"]["class_conditional"]["max_miss_rates"] = max_miss_rates or {}
    return Certificate.model_validate(content)


def parse_margins(text):
    """A prompt is "ID STAND_IN_MARGIN REFERENCE_MARGIN". One that contains "long" is too long for both models."""
    if "long" in text:
        raise ContextLengthError("the prompt is too long")
    return [float(word) for word in text.split()[1:]]


class Service:
    def __init__(self, state_directory, certificate=CERTIFICATE, **options):
        self.config = build_verifier_config(certificate, **{"audit": {"rate": 0}} | options)
        self.ledger = CountingLedger(Ledger(state_directory, {"v": self.config}))
        self.stand_in = FakeScorer(self.config, lambda text: parse_margins(text)[0], "nf4")
        self.reference = FakeScorer(self.config, lambda text: parse_margins(text)[1])
        self.router = self.add_router()
        self.cascade = self.router.cascades["v"]

    def add_router(self):
        return build_router(self.ledger, self.config, self.stand_in, self.reference)

    async def verify(self, texts, task="published", router=None, **options):
        request = VerifyMany(task=task, items=[build_prompt(text) for text in texts], **options)
        return (await (router or self.router).verify(request))["results"]

    async def get_reasons(self, texts, **options):
        return [result["reason"] for result in await self.verify(texts, **options)]

    async def get_status(self, task="published"):
        await self.cascade.auditor.drain()
        return next(status for status in await self.router.list_statuses() if status["task"] == task)


async def test_cascade_fails_closed(tmp_path):
    async def decide(text, **options):
        [result] = await Service(tmp_path, **options).verify([text])
        return result["decision"], result["reason"]

    assert await decide("a 5 -5") == ("YES", None)
    assert await decide("a nan -5") == ("NO", "non_finite")
    with pytest.raises(UnavailableError, match="non-finite"):
        await decide("a 0.01 nan")
    (tmp_path / "decisions.jsonl").mkdir()
    with pytest.raises(UnavailableError, match="decision log"):
        await decide("a 5 -5", decision_log=True)
    (tmp_path / "audit.sqlite3").write_text("damaged" * 100)
    assert await decide("a 5 -5") == ("NO", "audit_unavailable")


async def test_failed_items_do_not_discard_the_other_results(tmp_path):
    service = Service(tmp_path)
    texts = ["a 5 5", "b 0.01 nan", "long", "c 0.01 -5"]
    expected = ["YES", "no_label", "context_length_exceeded", "NO"]
    results = await service.verify(texts, allow_partial=True)
    assert [result.get("decision") or result["code"] for result in results] == expected
    with pytest.raises(UnavailableError, match=r"^items\.1: ") as failure:
        await service.verify(texts)
    assert failure.value.response_fields == {"results": results}


async def test_item_with_wrong_fields_fails_alone_only_with_allow_partial(tmp_path):
    service = Service(tmp_path)
    items = [build_prompt("a 0.01 5", task="published"), build_prompt("b 5 5", task="absent")]
    with pytest.raises(Exception, match=r"^items\.1: task: 'absent' is unknown"):
        await service.router.verify(VerifyMany(items=items))
    assert service.reference.scored_texts == []
    first, second = (await service.router.verify(VerifyMany(items=items, allow_partial=True)))["results"]
    assert (first["decision"], second["code"]) == ("YES", "not_found")


async def test_measure_reports_an_error_for_each_failed_item(tmp_path):
    request = MeasureRequest(task="published", items=[build_prompt("a 2 -3"), build_prompt("long")])
    first, second = (await measure_prompts(Service(tmp_path).cascade, request))["records"]
    assert (first["margin"], first["reference_decision"], first["reference_calls"]) == (2, "NO", 1)
    assert (second["code"], second["decision"], second["reference_decision"]) == ("context_length_exceeded", None, None)


async def test_only_served_decisions_are_audited_without_a_miss_rate_bound(tmp_path):
    service = Service(tmp_path, audit={"rate": 1})
    results = await service.verify(["a 5 5", "b 0.01 5", "c 5 -5"], wait_for_audits=True)
    assert [(result["audited"], result["reference_calls"]) for result in results] == [(True, 1), (False, 1), (True, 1)]
    status = await service.get_status()
    assert (status["levels"][1]["YES"]["audits"], status["levels"][1]["YES"]["disagreements"]) == (2, 1)
    assert not status["has_miss_rate_bound"]
    assert await service.get_reasons(["c 5 -5"]) == ["overruled"]


def test_sampled_share_equals_the_audit_rate(tmp_path):
    auditor = Service(tmp_path, audit={"rate": 0.1}).cascade.auditor
    assert 1700 < sum(auditor.should_sample() for _ in range(20_000)) < 2300  # seven standard deviations


async def test_audit_is_retried_and_delays_no_request(tmp_path):
    service = Service(tmp_path, audit={"rate": 1})
    attempts = []

    def fail_twice(text):
        attempts.append(text)
        if len(attempts) <= 2:
            raise OverloadedError("the queue is full")
        return 5

    service.reference.get_margin = fail_twice
    assert await service.get_reasons(["a 5 5", "b 5 5", "c 5 5"]) == [None] * 3
    assert service.reference.scored_texts == []
    status = await service.get_status()
    assert (status["status"], status["levels"][1]["YES"]["audits"]) == ("in_force", 3)


async def test_lost_audits_disable_only_their_task_and_cost_no_second_call(tmp_path):
    tasks = {"published": {"certificate": CERTIFICATE}, "other": {"certificate": CERTIFICATE}}
    service = Service(tmp_path, tasks=tasks, audit={"rate": 1, "timeout_s": 0.4})

    def fail_always(_):
        raise OverloadedError("the queue is full")

    service.reference.get_margin = fail_always
    await service.verify(["a 5 5", "b 5 5", "c 5 5"], wait_for_audits=True)
    service.reference.get_margin = lambda _: 5
    assert await service.get_reasons(["d 5 5"], wait_for_audits=True) == ["audit_unavailable"]
    assert service.reference.scored_texts == ["d 5 5"]
    assert await service.get_reasons(["e 5 5"], task="other") == [None]
    await service.cascade.auditor.drain()


async def test_full_backlog_delays_a_request_and_does_not_escalate_it(tmp_path):
    service = Service(tmp_path, audit={"rate": 1, "max_backlog": 2})
    score_prompts = service.reference.score_prompts

    async def score_slowly(prompts, *arguments):
        await asyncio.sleep(0.1 * bool(prompts))
        return await score_prompts(prompts, *arguments)

    service.reference.score_prompts = score_slowly
    assert [await service.get_reasons([f"{index} 5 5"]) for index in range(6)] == [[None]] * 6
    assert (await service.get_status())["levels"][1]["YES"]["audits"] == 6


def build_endpoint_service(state_directory, endpoint, **options):
    certificate = build_certificate(tau_yes=1, tau_no=1)
    tasks = {"published": {"certificate": certificate}, "other": {"certificate": build_certificate(model="other")}}
    accepted_ids = [task["certificate"].id for task in tasks.values()]
    reference = {"endpoint": endpoint.url, "model": "big"}
    return Service(state_directory, tasks=tasks, accept_unfingerprinted=accepted_ids, reference=reference, **options)


def refuse_flagged(prompt, _attempt_index):
    return BEHAVIORS_BY_NAME["openai_invalid_prompt"] if "flagged" in prompt else None


async def test_refused_prompts_are_disagreements_of_their_own_task(tmp_path):
    with Endpoint(lambda _: "YES") as endpoint:
        endpoint.select_behavior = refuse_flagged
        service = build_endpoint_service(tmp_path, endpoint, audit={"rate": 1})
        await service.verify([f"flagged{index} 5" for index in range(20)], wait_for_audits=True)
        assert (await service.get_status())["status"] == "drift"
        assert (await service.get_status("other"))["status"] == "in_force"
        assert await service.get_reasons(["a 5"], task="other", wait_for_audits=True) == [None]


async def test_retry_of_a_failed_batch_is_not_billed_again(tmp_path):
    with Endpoint(lambda _: "YES") as endpoint:
        endpoint.select_behavior = refuse_flagged
        service = build_endpoint_service(tmp_path, endpoint)
        with pytest.raises(UnavailableError, match="refused"):
            await service.verify(["a 0.1", "flagged 0.1"])
        assert await service.get_reasons(["a 0.1"]) == ["below_threshold"]
        assert endpoint.call_count == 2


async def test_new_model_snapshot_makes_the_certificate_stale_on_every_router(tmp_path):
    with Endpoint(lambda _: "YES") as endpoint:
        service = build_endpoint_service(tmp_path, endpoint)
        request = MeasureRequest(task="published", items=[build_prompt("a 1")])
        fingerprint = (await measure_prompts(service.cascade, request))["fingerprint"]
        certificate = Certificate.model_validate(build_published_thresholds("big") | {"fingerprint": fingerprint})
        await load_certificate(service.cascade, "published", certificate)
        assert await service.get_reasons(["b 5"]) == [None]
        endpoint.model = "big-2027-01-01"
        await service.verify(["c 0.01"])
        for router in (service.router, service.add_router()):
            assert await service.get_reasons(["b 5"], router=router) == ["stale_certificate"]


async def test_reference_id_changes_with_the_endpoint(tmp_path):
    with Endpoint(lambda _: "YES") as first, Endpoint(lambda _: "YES") as second:
        statuses = [
            await build_endpoint_service(tmp_path, endpoint).get_status() for endpoint in (first, first, second)
        ]
    assert statuses[0]["reference_id"] == statuses[1]["reference_id"] != statuses[2]["reference_id"]


def generate_rare_label_texts(seed, miss_rate):
    """Return 1,500 prompts, of which 4% are YES. Those that are not missed escalate."""
    generator = random.Random(seed)
    texts = []
    for index in range(1500):
        is_yes = generator.random() < 0.04
        escalates = is_yes and generator.random() >= miss_rate
        texts.append(f"{index} {0.01 if escalates else -5} {5 if is_yes else -5}")
    return texts


@pytest.mark.parametrize(("miss_rate", "expected_status"), [(0.08, "in_force"), (0.6, "drift")])
async def test_miss_rate_monitor_detects_a_lost_rare_label(tmp_path, miss_rate, expected_status):
    certificate = build_certificate({"YES": 0.1}, tau_yes=1, tau_no=1)
    service = Service(tmp_path, certificate, audit={"rate": 1})
    texts = generate_rare_label_texts(0, miss_rate)
    await service.verify(texts, wait_for_audits=True)
    assert len(service.reference.scored_texts) == len(texts)
    status = await service.get_status()
    level = status["levels"][1]
    assert (status["status"], status["has_miss_rate_bound"], level["NO"]["alarmed"]) == (expected_status, True, False)
    assert level["miss_rates"]["YES"]["audits"] == sum(text.endswith(" 5") for text in texts)
    assert level["miss_rates"]["YES"]["misses"] == sum(text.endswith("-5 5") for text in texts)
    assert await service.get_reasons(["x -5 -5"]) == [None if expected_status == "in_force" else "drift"]
    assert await service.get_reasons(["y 5 5"]) == [None]
    await service.cascade.auditor.drain()


async def test_decision_makes_no_ledger_call(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot_cache, "_PREFETCH_AGE_S", math.inf)
    tasks = {f"task-{index}": {"certificate": CERTIFICATE} for index in range(200)}
    service = Service(tmp_path, tasks=tasks)
    started_at = time.monotonic()
    for task in tasks:
        assert await service.get_reasons(["a 5 5"], task=task) == [None]
    assert service.ledger.call_counts.total() <= 1 + (time.monotonic() - started_at) / MAX_SNAPSHOT_AGE_S


async def test_alarm_reaches_another_router_within_the_snapshot_age(tmp_path):
    service = Service(tmp_path, audit={"rate": 1})
    other_router = service.add_router()
    assert await service.get_reasons(["a 5 5"], router=other_router, wait_for_audits=True) == [None]
    await service.verify([f"{index} 5 -5" for index in range(20)], wait_for_audits=True)
    assert await service.get_reasons(["b 5 5"]) == ["drift"]
    await asyncio.sleep(MAX_SNAPSHOT_AGE_S)
    assert await service.get_reasons(["b 5 5"], router=other_router) == ["drift"]


async def test_load_returns_once_every_router_serves_the_certificate(tmp_path):
    service = Service(tmp_path)
    other_router = service.add_router()
    await service.verify(["a 5 5"], router=other_router)
    certificate = build_certificate(tau_yes=3)
    check_load_status(certificate, await load_certificate(service.cascade, "published", certificate))
    [result] = await service.verify(["a 5 5"], router=other_router)
    assert result["certificate_id"] == certificate.id


async def test_load_succeeds_while_the_ledger_is_marked_down(tmp_path):
    class RestartingLedger:
        def __getattr__(self, _method):
            raise UnavailableError("ledger is down")

    service = Service(tmp_path)
    service.cascade.ledger.remote_fail_fast = RestartingLedger()
    certificate = build_certificate(tau_yes=3)
    assert (await load_certificate(service.cascade, "published", certificate))["status"] == "in_force"


async def test_load_command_fails_unless_the_certificate_serves(tmp_path):
    service = Service(tmp_path)
    await service.verify(["a 5 5"], router=service.add_router())
    certificates = [build_certificate(tau_yes=tau) for tau in (3, 4)]
    statuses = await asyncio.gather(*(load_certificate(service.cascade, "published", c) for c in certificates))
    with pytest.raises(SetupError, match="concurrent load"):
        check_load_status(certificates[0], statuses[0])
    check_load_status(certificates[1], statuses[1])

    content = build_published_thresholds("base/model")
    content["alpha"] = {"0.05": {"class_conditional": {"tau_yes": None, "tau_no": None}}}
    empty = Certificate.model_validate(content)
    with pytest.raises(SetupError, match="every row escalates"):
        check_load_status(empty, await load_certificate(service.cascade, "published", empty))

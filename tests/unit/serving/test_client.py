"""Retries, deadlines and liveness checks, on a fake Serve handle."""

import asyncio

import pytest
from ray.exceptions import ActorUnavailableError

from deployments.common.errors import BadRequestError, DeadlineExceededError, StaleReplicaError, UnavailableError
from deployments.schemas.deployment import State
from deployments.serving import client as client_module
from tests.support.handles import HANG, create_client


def build_actor_error(replica_index):
    return ActorUnavailableError("unreachable", bytes([replica_index]) * 16)


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    for name in ("_RETRY_DELAY_S", "_OVERDUE_S", "_CONTROL_CALL_TIMEOUT_S"):
        monkeypatch.setattr(client_module, name, 0.001)


async def test_repeated_failures_of_one_replica_count_once():
    client, _ = create_client(*[build_actor_error(1)] * 9, "result")
    assert await client.remote.embed() == "result"


async def test_call_fails_after_losing_four_replicas():
    client, handle = create_client(*map(build_actor_error, range(1, 9)))
    with pytest.raises(UnavailableError, match="died"):
        await client.remote.embed()
    assert len(handle.responses) == 4


async def test_request_error_is_raised_without_retry():
    client, _ = create_client(BadRequestError("too long"), "result")
    with pytest.raises(BadRequestError, match="too long"):
        await client.remote.embed()


async def test_stale_replica_is_retried_unless_call_fails_fast():
    client, _ = create_client(StaleReplicaError("old"), "result", StaleReplicaError("old"), "result")
    assert await client.remote.embed() == "result"
    with pytest.raises(StaleReplicaError):
        await client.remote_fail_fast.embed()


async def test_deadline_cancels_call():
    client, handle = create_client(deadline_s=0.02)
    with pytest.raises(DeadlineExceededError):
        await client.remote.embed()
    assert handle.responses[0].is_cancelled


async def test_deadline_cancels_stream():
    client, handle = create_client([HANG], deadline_s=0.02)
    with pytest.raises(DeadlineExceededError):
        await anext(client.remote.stream_outputs())
    assert handle.responses[0].is_cancelled


async def test_stream_is_retried_before_first_item():
    client, _ = create_client([build_actor_error(1)], ["a", "b"])
    assert [item async for item in client.remote.stream_outputs()] == ["a", "b"]


async def test_stream_is_not_retried_after_first_item():
    client, _ = create_client(["a", build_actor_error(1)], ["a", "b"])
    stream = client.remote.stream_outputs()
    assert await anext(stream) == "a"
    with pytest.raises(UnavailableError):
        await anext(stream)


async def test_unresponsive_replica_aborts_fail_fast_calls_and_down_state_aborts_all():
    client, _ = create_client(replica_count=1)
    waiting_call = asyncio.create_task(client.remote.embed())
    fail_fast_call = asyncio.create_task(client.remote_fail_fast.embed())
    await asyncio.sleep(0.01)
    await client.check_liveness()
    with pytest.raises(UnavailableError, match="does not answer"):
        await fail_fast_call
    assert not waiting_call.done()
    assert not client.state.can_answer
    client.update_state(State("down", reason="no weights"))
    with pytest.raises(UnavailableError, match="no weights"):
        await waiting_call


async def test_busy_replica_that_answers_ping_stays_ready():
    client, _ = create_client(HANG, "cpu")
    pending_call = asyncio.create_task(client.remote_fail_fast.embed())
    await asyncio.sleep(0.01)
    await client.check_liveness()
    assert client.state.can_answer
    assert not pending_call.done()

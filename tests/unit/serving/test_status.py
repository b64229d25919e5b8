"""The conversion of Serve's status to deployment states, and the periodic task that polls it."""

import asyncio
from types import SimpleNamespace

import pytest

from deployments.common.errors import SetupError, UnavailableError
from deployments.config.base import CheckpointConfig
from deployments.schemas.deployment import State
from deployments.serving import status as status_module
from deployments.serving.background import start_periodic_task
from deployments.serving.load_failure import LoadFailure
from deployments.serving.status import StatusWatcher, convert_status
from tests.support.handles import create_client

UNSCHEDULABLE_MESSAGE = 'Resources required for each replica: {"GPU": 1}, total'


def build_status(status, message="", **replica_states):
    return SimpleNamespace(status=status, message=message, replica_states=replica_states)


def format_traceback(error):
    return f"Traceback\nRuntimeError: {LoadFailure.from_exception('a/b', error).encode()}\n"


@pytest.mark.parametrize(
    ("status", "name", "recovering", "reason"),
    [
        (build_status("UPDATING", RUNNING=1, STARTING=1), "ready", False, None),
        (build_status("HEALTHY"), "idle", False, None),
        (build_status("UPSCALING", STARTING=1), "starting", False, None),
        (build_status("UNHEALTHY", STARTING=1), "starting", True, "being replaced"),
        (build_status("UNHEALTHY", format_traceback(SetupError("gated"))), "down", False, "a/b failed to load: gated"),
        (build_status("UNHEALTHY", "RuntimeError: a library failed to load: x"), "starting", True, "being replaced"),
        (build_status("DEPLOY_FAILED"), "down", False, "cannot start"),
        (build_status("UPDATING", UNSCHEDULABLE_MESSAGE), "starting", False, '{"GPU": 1}'),
    ],
)
def test_serve_status_is_converted(status, name, recovering, reason):
    state = convert_status(status)
    assert (state.name, state.recovering) == (name, recovering)
    if reason is None:
        assert not state.reason
    else:
        assert reason in state.reason


def test_last_load_failure_round_trips_with_any_characters():
    inner_message = LoadFailure(model="c/d", cause="inner").encode()
    message = format_traceback(KeyError("first")) + format_traceback(SetupError(f'"α"\n {{\\ {inner_message}'))
    assert LoadFailure.decode(message) == LoadFailure(model="a/b", cause=f'"α" {{\\ {inner_message}')


async def test_watcher_keeps_device_during_build_and_detects_shutdown(monkeypatch):
    application = SimpleNamespace(status="RUNNING")
    client, _ = create_client("cuda")
    monkeypatch.setattr(status_module.serve, "status", lambda: SimpleNamespace(applications={"app": application}))
    monkeypatch.setattr(status_module, "_HEALTHY_POLL_DELAY_S", 0)
    watcher = StatusWatcher("app", {"model": client}, {"model": CheckpointConfig(model="a/b")}, asyncio.Event())
    for deployments in [{"model": build_status("HEALTHY", RUNNING=1)}, {}]:
        application.deployments = deployments
        await watcher.poll_status()
        assert client.state == State("ready", 1, device="cuda")
    application.status = "DELETING"
    await watcher.poll_status()
    with pytest.raises(UnavailableError, match="stopping"):
        await client.remote.embed()


@pytest.mark.parametrize(
    ("status", "autoscaling", "expected"),
    [
        (build_status("HEALTHY", RUNNING=1), None, True),
        (build_status("HEALTHY", RUNNING=2), None, False),
        (build_status("HEALTHY", RUNNING=1, STOPPING=1), None, False),
        (build_status("UPDATING", RUNNING=1), None, False),
        (build_status("HEALTHY", RUNNING=1), {"min_replicas": 0, "max_replicas": 1}, False),
    ],
)
def test_socket_requires_single_fixed_replica(status, autoscaling, expected):
    checkpoint = CheckpointConfig(model="a/b", autoscaling=autoscaling)
    assert status_module._has_single_fixed_replica(status, checkpoint) == expected


async def test_periodic_task_continues_after_exception(caplog):
    errors = [KeyError("secret")]
    finished = asyncio.Event()

    async def fail_once():
        if errors:
            raise errors.pop()
        finished.set()

    task = start_periodic_task(fail_once, 0)
    await asyncio.wait_for(finished.wait(), 1)
    task.cancel()
    assert "secret" not in caplog.text

"""A client and a replica in one process, connected by a real Unix socket."""

import asyncio
import os
import random
from contextlib import aclosing
from pathlib import Path

import numpy as np
import pytest

from deployments.common.context import start_request
from deployments.common.errors import BadRequestError, DeadlineExceededError, UnavailableError
from deployments.serving.replica import RpcServer
from deployments.serving.transport import ReplicaLostError
from deployments.serving.unix_socket.connection import CONNECT_METHOD, STREAM_WINDOW
from deployments.serving.unix_socket.server import UnixSocketServer
from deployments.serving.unix_socket.transport import UnixSocketTransport
from tests.support.handles import create_client

MEGABYTE = 1 << 20


@pytest.fixture(params=[False, True], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    """Serve's replicas use uvloop where it is installed, and it buffers writes differently."""
    if request.param:
        pytest.importorskip("uvloop")
    return "asyncio", {"use_uvloop": request.param}


class FakeReplica(RpcServer):
    stop = RpcServer.__del__

    def __del__(self):
        """Only Serve can await a destructor."""


class FakeModel:
    def __init__(self):
        self.started = asyncio.Event()
        self.cancelled = asyncio.Event()
        self.released = asyncio.Event()
        self.yielded_count = 0

    async def echo(self, value, delay_s=0):
        await asyncio.sleep(delay_s)
        return value

    async def raise_bad_request(self):
        raise BadRequestError("too long")

    async def return_unpicklable(self):
        return lambda: None

    async def wait_for_release(self, result="socket"):
        self.started.set()
        try:
            await self.released.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return result

    async def stream_numbers(self, count):
        for number in range(count):
            self.yielded_count += 1
            yield number
        await self.wait_for_release()


async def connect_client():
    """Return a client with an open socket, its replica and the model. A call through the handle returns "handle"."""
    client, handle = create_client(*["handle"] * 9, replica_count=1, deadline_s=60)
    model = FakeModel()
    replica = FakeReplica(model)
    call_handle = handle.remote
    handle.remote = lambda method, *args: replica.call(method, *args) if method == CONNECT_METHOD else call_handle()
    client.set_socket_enabled(True)
    await client.ensure_socket()
    return client, replica, model


def get_socket_ends(client, replica):
    """Return the asyncio transports of the router and of the replica."""
    [session] = replica._socket_server._sessions.values()
    return client._socket_transport._connection._writer.transport, session._connection._writer.transport


async def run_event_loop(iteration_count=200):
    for _ in range(iteration_count):
        await asyncio.sleep(0)


async def test_concurrent_calls_of_any_size_get_their_own_results():
    client, _, _ = await connect_client()
    rng = random.Random(0)
    values = [np.full(rng.choice([0, 1, 999, 10**6]), number) for number in range(60)]
    results = await asyncio.gather(*(client.remote.echo(value, rng.random() / 50) for value in values))
    assert all(map(np.array_equal, results, values))
    with pytest.raises(BadRequestError, match="too long"):
        await client.remote.raise_bad_request()


async def test_deadline_cancels_call_on_replica():
    client, _, model = await connect_client()
    start_request(0.2)
    with pytest.raises(DeadlineExceededError):
        await client.remote.wait_for_release()
    await asyncio.wait_for(model.cancelled.wait(), 5)
    start_request(5)
    assert await client.remote.echo("socket") == "socket"


async def test_stream_preserves_order():
    client, _, model = await connect_client()
    model.released.set()
    assert [number async for number in client.remote.stream_numbers(500)] == list(range(500))


async def test_disconnect_cancels_stream():
    client, _, model = await connect_client()
    async with aclosing(client.remote.stream_numbers(2)) as stream:
        assert await anext(stream) == 0
    await asyncio.wait_for(model.cancelled.wait(), 5)


async def test_slow_stream_reader_suspends_only_its_own_stream():
    client, _, model = await connect_client()
    model.released.set()
    slow_stream = client.remote.stream_numbers(1000)
    assert await anext(slow_stream) == 0
    await run_event_loop()
    assert model.yielded_count == STREAM_WINDOW + 1
    assert await client.remote.echo("socket") == "socket"
    assert [number async for number in client.remote.stream_numbers(100)] == list(range(100))
    assert [number async for number in slow_stream] == list(range(1, 1000))


async def test_closing_suspended_stream_lets_replica_stop():
    client, replica, _ = await connect_client()
    async with aclosing(client.remote.stream_numbers(1000)) as stream:
        await anext(stream)
        stop_task = asyncio.create_task(replica.stop())
        await run_event_loop()
        assert not stop_task.done()
    await asyncio.wait_for(stop_task, 5)


async def test_request_buffer_is_bounded_while_replica_does_not_read():
    client, replica, _ = await connect_client()
    router_end, replica_end = get_socket_ends(client, replica)
    await run_event_loop()
    replica_end.pause_reading()
    payload = bytes(MEGABYTE)
    calls = [asyncio.create_task(client.remote.echo(payload)) for _ in range(20)]
    await run_event_loop()
    assert 0 < router_end.get_write_buffer_size() < 2 * MEGABYTE
    calls.pop().cancel()  # its request is still waiting for buffer space
    replica_end.resume_reading()
    assert await asyncio.gather(*calls) == [payload] * 19


async def test_reply_buffer_is_bounded_while_router_does_not_read():
    client, replica, model = await connect_client()
    router_end, replica_end = get_socket_ends(client, replica)
    payload = bytes(MEGABYTE)
    calls = [asyncio.create_task(client.remote.wait_for_release(payload)) for _ in range(20)]
    await asyncio.create_task(client.remote.echo("sent after all other calls"))
    router_end.pause_reading()
    model.released.set()
    await run_event_loop()
    assert 0 < replica_end.get_write_buffer_size() < 2 * MEGABYTE

    model.started.clear()
    calls.append(asyncio.create_task(client.remote.wait_for_release(payload)))
    await run_event_loop()
    assert not model.started.is_set()
    router_end.resume_reading()
    assert await asyncio.gather(*calls) == [payload] * 21


async def test_calls_waiting_for_buffer_space_fall_back_to_handle_when_socket_closes():
    client, replica, _ = await connect_client()
    _, replica_end = get_socket_ends(client, replica)
    await run_event_loop()
    replica_end.pause_reading()
    calls = [asyncio.create_task(client.remote.echo(bytes(MEGABYTE))) for _ in range(5)]
    await run_event_loop()
    replica_end.abort()
    assert await asyncio.gather(*calls) == ["handle"] * 5


async def test_started_stream_fails_when_socket_closes():
    client, _, _ = await connect_client()
    stream = client.remote.stream_numbers(1)
    assert await anext(stream) == 0
    await client.remote.return_unpicklable()
    with pytest.raises(UnavailableError, match="died"):
        await anext(stream)


async def test_draining_replica_finishes_running_calls_and_redirects_new_ones():
    client, replica, model = await connect_client()
    running_call = asyncio.create_task(client.remote.wait_for_release())
    await model.started.wait()
    stop_task = asyncio.create_task(replica.stop())
    assert await client.remote.echo("socket") == "handle"
    assert not stop_task.done()
    model.released.set()
    assert await running_call == "socket"
    await stop_task


async def test_closed_socket_falls_back_to_handle_and_reopens():
    client, _, model = await connect_client()
    running_call = asyncio.create_task(client.remote.wait_for_release())
    await model.started.wait()
    assert await client.remote.return_unpicklable() == "handle"
    assert await running_call == "handle"
    await asyncio.wait_for(model.cancelled.wait(), 5)
    await client.ensure_socket()
    assert await client.remote.echo("socket") == "socket"


async def test_disabled_socket_is_not_used():
    client, _, _ = await connect_client()
    client.set_socket_enabled(False)
    assert await client.remote.echo("socket") == "handle"


async def test_connection_to_other_node_is_attempted_once():
    client, handle = create_client(False, "handle")
    client.set_socket_enabled(True)
    for _ in range(3):
        await client.ensure_socket()
    assert await client.remote.embed() == "handle"
    assert len(handle.responses) == 2


async def test_socket_path_is_private_and_removed(monkeypatch):
    server = UnixSocketServer(FakeModel().echo, None)
    paths = []

    async def request_connection(path):
        paths.append(Path(path))
        assert paths[-1].parent.stat().st_mode & 0o077 == 0
        return await server.connect(path)

    transport = await UnixSocketTransport.open("model", request_connection)
    assert await transport.call("a", ()) == "a"
    assert not paths[0].parent.exists()
    assert not await server.connect(str(paths[0]))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert await UnixSocketTransport.open("model", request_connection) is None
    await server.drain()
    with pytest.raises(ReplicaLostError):
        await transport.call("a", ())

"""The router's side of the socket."""

import asyncio
import itertools
import tempfile
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

from deployments.serving.transport import ReplicaLostError
from deployments.serving.unix_socket.connection import STREAM_WINDOW, Connection, MessageType, SocketMessage

_ACCEPT_TIMEOUT_S = 4
_ITEMS_PER_ACKNOWLEDGEMENT = STREAM_WINDOW // 2


class UnixSocketTransport:
    """Implements `Transport`. Once the socket closes or the replica drains, calls raise `ReplicaLostError`."""

    def __init__(self, deployment_name: str, connection: Connection) -> None:
        self.is_open = True
        self._deployment_name = deployment_name
        self._connection = connection
        self._call_ids = itertools.count()
        self._reply_queues: dict[int, asyncio.Queue[SocketMessage]] = {}  # for each call that is running on the replica
        self._receive_task = asyncio.create_task(self._receive_replies())

    @classmethod
    async def open(cls, deployment_name: str, request_connection: Callable[[str], Awaitable[bool]]) -> Self | None:
        """Listen on a temporary socket, and return a transport once the replica connects, or None if it does not.

        `request_connection` must pass the socket's path to the replica's `UnixSocketServer.connect`.
        """
        connections = asyncio.Queue[Connection]()

        def accept_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            connections.put_nowait(Connection(reader, writer))

        with suppress(OSError), tempfile.TemporaryDirectory() as socket_directory:  # mode 0700
            path = f"{socket_directory}/rpc.sock"
            listener = await asyncio.start_unix_server(accept_connection, path)
            try:
                if await request_connection(path):
                    return cls(deployment_name, await asyncio.wait_for(connections.get(), _ACCEPT_TIMEOUT_S))
            finally:
                listener.close()
        return None

    async def call(self, method: str, args: tuple[Any, ...]) -> Any:
        call_id, replies = await self._start_call(MessageType.CALL, method, args)
        try:
            reply = await replies.get()
        finally:
            self._cancel_if_running(call_id)
        if reply.type == MessageType.REJECTED:
            raise self._build_lost_error()
        return reply.payload

    async def stream(self, method: str, args: tuple[Any, ...]) -> AsyncGenerator[Any, None]:
        call_id, replies = await self._start_call(MessageType.OPEN_STREAM, method, args)
        consumed_count = 0
        try:
            while (reply := await replies.get()).type == MessageType.ITEM:
                yield reply.payload
                consumed_count += 1
                if consumed_count % _ITEMS_PER_ACKNOWLEDGEMENT == 0:
                    self._connection.send_nowait(MessageType.ACKNOWLEDGE, call_id, _ITEMS_PER_ACKNOWLEDGEMENT)
        finally:
            self._cancel_if_running(call_id)
        if reply.type == MessageType.REJECTED:
            raise self._build_lost_error()

    async def _start_call(
        self, message_type: MessageType, method: str, args: tuple[Any, ...]
    ) -> tuple[int, asyncio.Queue[SocketMessage]]:
        """Send a call, and return its id and reply queue. Raise `ReplicaLostError` if the socket has closed."""
        call_id = next(self._call_ids)
        await self._connection.send(message_type, call_id, (method, args))
        if self._receive_task.done():
            raise self._build_lost_error()
        replies = asyncio.Queue[SocketMessage]()  # holds at most STREAM_WINDOW items and the final message
        self._reply_queues[call_id] = replies
        return call_id, replies

    def _cancel_if_running(self, call_id: int) -> None:
        if self._reply_queues.pop(call_id, None) is not None:
            self._connection.send_nowait(MessageType.CANCEL, call_id)

    def _build_lost_error(self) -> ReplicaLostError:
        """Return a `ReplicaLostError` with a unique dummy `replica_id`.

        Each failure then counts toward the client's limit of lost replicas, so a call is not retried forever.
        """
        return ReplicaLostError(f"a replica of {self._deployment_name} died during the request", replica_id=object())

    async def _receive_replies(self) -> None:
        """Route each reply to its call's queue. When the socket closes, fail the remaining calls with REJECTED."""
        async for reply in self._connection.receive_messages():
            if reply.type == MessageType.REJECTED:
                self.is_open = False
            replies = self._reply_queues.get(reply.call_id)
            if replies is not None:
                replies.put_nowait(reply)
                if reply.type != MessageType.ITEM:
                    del self._reply_queues[reply.call_id]
        self.is_open = False
        for call_id, replies in self._reply_queues.items():
            replies.put_nowait(SocketMessage(MessageType.REJECTED, call_id))

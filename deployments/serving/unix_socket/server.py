"""The replica's side of the socket."""

import asyncio
import contextvars
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from deployments.common.errors import log_redacted_error
from deployments.serving.unix_socket.connection import STREAM_WINDOW, Connection, MessageType, SocketMessage

CallHandler = Callable[..., Awaitable[Any]]
StreamHandler = Callable[..., AsyncGenerator[Any, None]]


class UnixSocketServer:
    """Serves one connection for each router on this node."""

    def __init__(self, call_handler: CallHandler, stream_handler: StreamHandler) -> None:
        """Each handler takes a method's name and its arguments, and returns or yields an error as a value."""
        self._call_handler = call_handler
        self._stream_handler = stream_handler
        self._sessions: dict[asyncio.Task[None], _Session] = {}
        self._draining = asyncio.Event()

    async def connect(self, path: str) -> bool:
        """Connect to a router's socket. Return False if `path` is unusable, as when the router is on another node."""
        try:
            # Unpickling can run code, so trust only a socket in a directory that this user owns.
            if Path(path).parent.lstat().st_uid != os.geteuid():
                return False
            connection = Connection(*await asyncio.open_unix_connection(path))
        except OSError:
            return False
        session = _Session(connection, self._call_handler, self._stream_handler, self._draining)
        # An empty context keeps Serve from attributing the session's calls to the request that opened it.
        task = asyncio.create_task(session.serve(), context=contextvars.Context())
        self._sessions[task] = session
        task.add_done_callback(self._sessions.pop)
        return True

    async def drain(self) -> None:
        """Reject new calls and finish the running ones. Serve waits only for calls that came through a handle."""
        self._draining.set()
        await asyncio.gather(*(session.close_when_idle() for session in self._sessions.values()))


class _Session:
    """Runs the calls of one connection, each in its own task."""

    def __init__(
        self, connection: Connection, call_handler: CallHandler, stream_handler: StreamHandler, draining: asyncio.Event
    ) -> None:
        self._connection = connection
        self._call_handler = call_handler
        self._stream_handler = stream_handler
        self._draining = draining
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._stream_credits: dict[int, asyncio.Semaphore] = {}

    async def serve(self) -> None:
        """Dispatch the router's messages until the connection closes, and then cancel the running calls."""
        async for message in self._connection.receive_messages():
            if message.type == MessageType.CANCEL:
                if task := self._tasks.get(message.call_id):
                    task.cancel()
            elif message.type == MessageType.ACKNOWLEDGE:
                if credits := self._stream_credits.get(message.call_id):
                    for _ in range(message.payload):
                        credits.release()
            else:
                await self._connection.wait_until_writable()  # take no new work while the router reads no replies
                self._start_call(message)
        for task in self._tasks.values():
            task.cancel()

    async def close_when_idle(self) -> None:
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        await self._connection.close()

    def _start_call(self, message: SocketMessage) -> None:
        """Run the call in a new task, or reply with REJECTED if the replica is draining."""
        if self._draining.is_set():
            self._connection.send_nowait(MessageType.REJECTED, message.call_id)
            return
        task = asyncio.create_task(self._run_call(message))
        self._tasks[message.call_id] = task
        task.add_done_callback(partial(self._tasks.pop, message.call_id))

    async def _run_call(self, message: SocketMessage) -> None:
        """Run a call or a stream, and reply with DONE. Close the connection if a reply cannot be sent."""
        method, args = message.payload
        result = None
        try:
            if message.type == MessageType.OPEN_STREAM:
                await self._send_items(message.call_id, self._stream_handler(method, *args))
            else:
                result = await self._call_handler(method, *args)
            await self._connection.send(MessageType.DONE, message.call_id, result)
        except Exception as error:
            log_redacted_error("Writing to a Unix socket failed", error)
            await self._connection.close()

    async def _send_items(self, call_id: int, items: AsyncGenerator[Any, None]) -> None:
        """Send each stream item, waiting while `STREAM_WINDOW` items are unacknowledged."""
        credits = asyncio.Semaphore(STREAM_WINDOW)
        self._stream_credits[call_id] = credits
        try:
            async with aclosing(items):
                async for item in items:
                    await credits.acquire()
                    await self._connection.send(MessageType.ITEM, call_id, item)
        finally:
            del self._stream_credits[call_id]

"""The messages of the socket protocol, and their framing as length-prefixed pickles.

Flow control has two levels. A call or a reply is serialized only while the write buffer is below its high-water mark.
And each stream has at most `STREAM_WINDOW` unacknowledged items, so that the router can always keep reading the
socket: a slow consumer suspends only its own stream.
"""

import asyncio
import pickle
from collections.abc import AsyncIterator
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

from deployments.common.errors import log_redacted_error

CONNECT_METHOD = "connect_socket"  # the router calls it through the handle, with the socket's path
STREAM_WINDOW = 32
_HEADER_BYTES = 8


class MessageType(IntEnum):
    # From the router:
    CALL = 1  # payload: (method, args)
    OPEN_STREAM = 2  # payload: (method, args)
    CANCEL = 3
    ACKNOWLEDGE = 4  # payload: the number of stream items consumed since the last acknowledgement
    # From the replica:
    ITEM = 5  # payload: one stream item
    DONE = 6  # payload: a call's result, or None at the end of a stream
    REJECTED = 7  # the replica is draining, and did not start the call


class SocketMessage(NamedTuple):
    type: int  # a MessageType
    call_id: int
    payload: Any = None


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._send_lock = asyncio.Lock()  # otherwise all suspended senders would write as soon as the buffer drains

    async def send(self, message_type: MessageType, call_id: int, payload: Any = None) -> None:
        """Wait for space in the write buffer, then write. Nothing is written if the caller is cancelled."""
        if not self._writer.transport.get_write_buffer_size() and not self._send_lock.locked():
            self.send_nowait(message_type, call_id, payload)
            return
        async with self._send_lock:
            await self.wait_until_writable()
            self.send_nowait(message_type, call_id, payload)

    def send_nowait(self, message_type: MessageType, call_id: int, payload: Any = None) -> None:
        """Write a message regardless of the buffer's size, or drop it if the socket is closing.

        This suits small control messages, of which each call has few.
        """
        if not self._writer.is_closing():
            data = pickle.dumps((int(message_type), call_id, payload), pickle.HIGHEST_PROTOCOL)
            self._writer.write(len(data).to_bytes(_HEADER_BYTES) + data)

    async def wait_until_writable(self) -> None:
        with suppress(OSError):  # `receive_messages` reports a lost connection, by ending
            await self._writer.drain()

    async def receive_messages(self) -> AsyncIterator[SocketMessage]:
        """Yield messages until the connection closes."""
        try:
            while True:
                length = int.from_bytes(await self._reader.readexactly(_HEADER_BYTES))
                yield SocketMessage(*pickle.loads(await self._reader.readexactly(length)))
        except (EOFError, OSError):
            pass
        except Exception as error:  # during an upgrade, the two processes may run different code
            log_redacted_error("Reading from a Unix socket failed", error)
        finally:
            self._writer.close()

    async def close(self) -> None:
        """Flush the write buffer and close the socket."""
        self._writer.close()
        with suppress(OSError):
            await self._writer.wait_closed()

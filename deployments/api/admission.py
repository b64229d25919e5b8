"""Admission control: limits the requests in flight, and the size and structure of their JSON bodies."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from starlette.requests import Request

from deployments.common.errors import BadRequestError, OverloadedError, RequestTooLargeError, UnsupportedEncodingError
from deployments.config.application import Limits

_UPLOAD_TIMEOUT_S = 60
_SMALL_BODY_BYTES = 64 * 1024
_MAX_DECOMPRESSED_CHUNK_BYTES = 1 << 20
_MAX_BUFFERED_BODIES = 8  # the router's buffer limit, in bodies of the maximum size
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[]{},"'))


@dataclass
class AdmissionSlot:
    """One admitted request."""

    buffered_bytes: int = 0


class AdmissionController:
    """Limits the number of requests in flight in one router, and the total size of their bodies."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._max_body_bytes = int(limits.body_mb * 2**20)
        self._request_count = 0
        self._buffered_bytes = 0

    @contextmanager
    def acquire_slot(self, ignore_limit: bool = False) -> Iterator[AdmissionSlot]:
        """Count a request as in flight during the block. Raise `OverloadedError` at `limits.open_requests`."""
        if self._request_count >= self._limits.open_requests and not ignore_limit:
            raise OverloadedError(f"the router has {self._request_count} requests open")
        self._request_count += 1
        slot = AdmissionSlot()
        try:
            yield slot
        finally:
            self._request_count -= 1
            self._buffered_bytes -= slot.buffered_bytes

    async def read_json(self, request: Request, slot: AdmissionSlot) -> Any:
        """Parse the body as JSON, whatever its content type. Raise if it exceeds a size or structure limit."""
        body = await self._read_body(request, slot)
        if len(body) > _SMALL_BODY_BYTES:
            await asyncio.to_thread(_check_json_limits, body, self._limits)
        # A small body needs the check only if its bracket count or its length could exceed a limit.
        elif body.count(b"[") + body.count(b"{") > self._limits.json_depth or len(body) > self._limits.json_values:
            _check_json_limits(body, self._limits)
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError as error:
            raise BadRequestError(f"the body is not valid JSON: {error}") from None

    async def _read_body(self, request: Request, slot: AdmissionSlot) -> bytearray:
        """Return the decompressed body. Its size counts toward the buffer limit until `slot` is released."""
        self._check_buffer_capacity(int(request.headers.get("content-length", 0)), slot)
        body = bytearray()
        timeout_s = min(_UPLOAD_TIMEOUT_S, self._limits.deadline_s)
        try:
            async with asyncio.timeout(timeout_s):
                async for chunk in _open_body_stream(request):
                    self._check_buffer_capacity(len(body) + len(chunk), slot)
                    body += chunk
                    slot.buffered_bytes += len(chunk)
                    self._buffered_bytes += len(chunk)
        except TimeoutError:
            raise BadRequestError(f"the body was not received within {timeout_s:g} s") from None
        return body

    def _check_buffer_capacity(self, body_bytes: int, slot: AdmissionSlot) -> None:
        """Raise if a body of `body_bytes` exceeds `limits.body_mb`, or does not fit beside the other bodies."""
        if body_bytes > self._max_body_bytes:
            raise RequestTooLargeError(f"the body is over the limit of {self._limits.body_mb:g} MB")
        total_bytes = self._buffered_bytes - slot.buffered_bytes + body_bytes
        if body_bytes > _SMALL_BODY_BYTES and total_bytes > _MAX_BUFFERED_BODIES * self._max_body_bytes:
            raise OverloadedError("the router's buffer for large request bodies is full")


def _open_body_stream(request: Request) -> AsyncIterator[bytes]:
    """Return the body's chunks, decompressed as `content-encoding` specifies."""
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding in ("", "identity"):
        return request.stream()
    if encoding in ("gzip", "deflate"):
        return _decompress_stream(request.stream(), encoding)
    raise UnsupportedEncodingError(f"content-encoding: {encoding[:40]} is not supported; send gzip, deflate or none")


async def _decompress_stream(chunks: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """Yield decompressed chunks of bounded size, so that the size limit applies before the body is in memory."""
    decompressor = zlib.decompressobj(32 + zlib.MAX_WBITS)  # detects a gzip or a zlib header
    async for chunk in chunks:
        while chunk:
            try:
                yield decompressor.decompress(chunk, _MAX_DECOMPRESSED_CHUNK_BYTES)
            except zlib.error:
                raise BadRequestError(f"the body is not valid {encoding}") from None
            if decompressor.unused_data:
                raise BadRequestError(f"the body has trailing bytes after its {encoding} data")
            chunk = decompressor.unconsumed_tail
            await asyncio.sleep(0)  # yield to the event loop between chunks
    if not decompressor.eof:
        raise BadRequestError(f"the body's {encoding} data is truncated")


def _check_json_limits(body: bytearray, limits: Limits) -> None:
    """Raise if `body` exceeds `json_depth` or `json_values`, without parsing it, which could block the event loop."""
    too_many_values = f"the body is over the limit of {limits.json_values:,} JSON values"
    # Keep only the brackets, commas and unescaped quotes.
    symbols = np.frombuffer(
        body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NON_STRUCTURAL_BYTES), np.uint8
    )
    is_quote = symbols == ord('"')
    # The cumulative XOR is true after an odd number of quotes, which is inside a string.
    is_outside_string = ~(np.logical_xor.accumulate(is_quote) | is_quote)
    if np.count_nonzero(is_outside_string) > 3 * limits.json_values:  # a value has at most a comma and two brackets
        raise RequestTooLargeError(too_many_values)
    symbols = symbols[is_outside_string]
    is_opening = (symbols == ord("[")) | (symbols == ord("{"))
    is_comma = symbols == ord(",")
    is_closing = ~(is_opening | is_comma)
    depths = np.cumsum(is_opening.astype(np.int32) - is_closing)
    if depths.max(initial=0) > limits.json_depth:
        raise BadRequestError(f"the body is nested past the limit of {limits.json_depth} levels")
    if np.count_nonzero(is_opening | is_comma) > limits.json_values:
        raise RequestTooLargeError(too_many_values)

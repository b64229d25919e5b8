"""Runs a request's CPU-bound preprocessing in a thread, with cooperative cancellation."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")
_cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


async def run_in_thread(function: Callable[[], Result]) -> Result:
    """As `asyncio.to_thread`, but if the caller is cancelled, `raise_if_cancelled` raises inside `function`."""
    cancel_event = threading.Event()

    def call_function() -> Result:
        _cancel_event.set(cancel_event)
        return function()

    try:
        return await asyncio.to_thread(call_function)
    finally:
        cancel_event.set()


def raise_if_cancelled() -> None:
    """Raise CancelledError if this thread's `run_in_thread` call was cancelled. Call it between slow steps."""
    cancel_event = _cancel_event.get()
    if cancel_event and cancel_event.is_set():
        raise asyncio.CancelledError

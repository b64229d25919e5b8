"""Periodic tasks that run for the lifetime of a replica."""

import asyncio
from collections.abc import Awaitable, Callable

from deployments.common.errors import log_redacted_error


def start_periodic_task(callback: Callable[[], Awaitable[None]], interval_s: float) -> asyncio.Task[None]:
    """Start a task that calls `callback`, logs any exception, and repeats after `interval_s`.

    The caller must keep a reference to the task, or it may be garbage collected.
    """

    async def run_forever() -> None:
        while True:
            try:
                await callback()
            except Exception as error:
                log_redacted_error("A background task failed", error)
            await asyncio.sleep(interval_s)

    return asyncio.create_task(run_forever())

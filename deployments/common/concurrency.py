"""Runs the coroutines of one request concurrently."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


async def gather_or_cancel(*coroutines: Coroutine[Any, Any, Result]) -> list[Result]:
    """Like `asyncio.gather`, but cancel the remaining coroutines when one raises."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()

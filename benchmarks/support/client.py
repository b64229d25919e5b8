"""HTTP clients that the benchmarks share."""

import asyncio
from collections.abc import Callable
from typing import Any

import aiohttp
import httpx
import orjson

PostFunction = Callable[[str, dict], Any]


def make_post_function(base_url: str) -> PostFunction:
    """Return `post(path, body)`, which returns the JSON reply and raises on an error status."""
    client = httpx.Client(base_url=base_url, timeout=900)
    return lambda path, body: client.post(path, json=body).raise_for_status().json()


def send_requests(url: str, bodies: list[dict], client_count: int = 1) -> list[dict]:
    """POST `bodies` from `client_count` concurrent clients. Return the JSON replies in order of completion."""
    pending_bodies = iter(bodies)
    replies = []

    async def run_client(session):
        for body in pending_bodies:
            async with session.post(url, json=body) as response:
                replies.append(await response.json(loads=orjson.loads))

    async def run_clients():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:
            await asyncio.gather(*(run_client(session) for _ in range(client_count)))

    asyncio.run(run_clients())
    return replies

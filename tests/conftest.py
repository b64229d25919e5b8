"""anyio's pytest plugin runs each `async def` test on a new event loop; pyproject.toml sets `anyio_mode`."""

import inspect

import pytest

ASYNC_TEST_TIMEOUT_S = 300


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


def pytest_itemcollected(item):
    if inspect.iscoroutinefunction(getattr(item, "function", None)):
        item.add_marker(pytest.mark.timeout(ASYNC_TEST_TIMEOUT_S, func_only=True))

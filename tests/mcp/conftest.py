"""The test server as fixtures. Those over HTTP are shared, and reset for each test."""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.mcp.shops import HttpShop, StdioShop


@pytest.fixture(scope="session")
def http_shops():
    with ExitStack() as running:
        yield cache(lambda kind: running.enter_context(HttpShop(kind)))


@pytest.fixture
def shop(request, http_shops, tmp_path):
    """Streamable HTTP, unless the test names a transport."""
    kind = getattr(request, "param", "http")
    return StdioShop(tmp_path) if kind == "stdio" else http_shops(kind).reset()

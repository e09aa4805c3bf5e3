"""A real Chromium, which the tests of a module share, and pages that may do nothing wrong."""

from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.console.kit import opened, program
from tests.server.live import served
from turnlog.server import create_app

# Playwright turns background networking and telemetry off. This leaves no name to reach, either.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)


@pytest.fixture
def console(browser):
    """Serves an agent, and opens its console at an address. After it, all turns have ended."""

    @asynccontextmanager
    async def console(agent, address="", app=None, **device):
        app = app or create_app(agent)
        async with served(app) as client, opened(browser, client.url, address, **device) as page:
            yield page

    return console

from contextlib import AsyncExitStack

import pytest

from tests.kit import Shop, agent_of
from tests.server.live import by_header, served
from turnlog.server import create_app


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def serve(shop):
    """Serves a script. Gives the agent and an HTTP client."""
    async with AsyncExitStack() as stack:

        async def serve(*script, policy=None, tools=(), app=None, **options):
            agent = agent_of(*script, tools=[*shop.tools, *tools], **options)
            app = {"authenticate": by_header, "policy": policy, "recover_every": None} | (app or {})
            return agent, await stack.enter_async_context(served(create_app(agent, **app)))

        yield serve
        shop.gate.opened.set()

"""Signing in to a server with OAuth, from discovery to a tool's result."""

import json
import sys
from pathlib import Path

import httpx2
import pytest
from mcp.client.oauth import AuthorizationRequiredError, BrowserAuth, InMemoryOAuthStore, OAuthApp

from tests.mcp.shops import Ledger, agent_with, browse, use
from tests.servers import Server
from turnlog.testing import call
from turnlog.tools.mcp import MCPConfig, MCPServer, MCPUnavailable


class Bank(Ledger, Server):
    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/mcp"

    def command(self):
        return [sys.executable, str(Path(__file__).with_name("bank.py")), str(self.port)]

    def toolset(self):
        return MCPServer("bank", url=self.url, auth=BrowserAuth("tests", open_url=browse))

    def set(self, *names):
        for name in names:
            (self.folder / name).touch()


@pytest.fixture(scope="module")
def running():
    with Bank() as server:
        yield server


@pytest.fixture
def bank(running):
    for name in "ledger", "decline":
        (running.folder / name).unlink(missing_ok=True)
    return running


async def test_one_sign_in_serves_until_its_tokens_are_revoked(bank):
    async with agent_with(bank.toolset()) as agent:
        assert (await use(agent, "bank__pay")).output == "person 1 paid"
        bank.set("expire")
        assert (await use(agent, "bank__pay")).output == "person 1 paid"
        bank.set("revoke")
        assert (await use(agent, "bank__pay")).output == "person 2 paid"
        for each in await agent.sessions():
            assert b"token-" not in await agent.export(each.session)
    assert bank.noted("") == ["sign-in", "pay", "refresh", "pay", "sign-in", "pay"]


async def test_a_server_of_a_file_signs_in(bank, tmp_path):
    (file := tmp_path / "mcp.json").write_text(json.dumps({"bank": {"url": bank.url}}))
    with pytest.raises(MCPUnavailable, match=r"HTTP 401.*auth="):
        await MCPConfig(file).tools()
    config = MCPConfig(file, {"bank": {"auth": BrowserAuth("tests", open_url=browse)}})
    async with agent_with(config) as agent:
        assert (await use(agent, "bank__pay")).output == "person 1 paid"


async def test_a_user_who_declines_is_asked_once_and_nothing_is_stored(bank):
    bank.set("decline")
    async with agent_with(bank.toolset()) as agent:
        with pytest.raises(MCPUnavailable) as raised:
            await agent.run("go")
        assert await agent.sessions() == []
    assert (raised.value.oauth_error.reason, bank.noted("")) == ("access_denied", ["sign-in"])


async def test_each_user_of_an_application_has_their_own_tokens(bank):
    callback = "http://127.0.0.1:1/{issuer_hash}/callback"  # the application's; never requested
    app = OAuthApp("tests", store=InMemoryOAuthStore(), redirect_uri=callback)

    async def sign_in(user, server):
        with pytest.raises(MCPUnavailable) as raised:
            await agent.run("go", user=user, tools=[server])
        needed = raised.value.oauth_error
        assert isinstance(needed, AuthorizationRequiredError)
        request = await needed.start_authorization(session_id=user)
        async with httpx2.AsyncClient() as browser:
            returned = (await browser.get(request.url)).headers["location"]
        await app.finish_authorization(returned, user_id=user, session_id=user)

    async def pay(user, server):
        agent.model.script.append(call("bank__pay"))
        await agent.run("go", user=user, tools=[server])
        return agent.model.requests[-1].messages[-1].results[0]

    async with (
        agent_with() as agent,
        MCPServer("bank", url=bank.url, auth=app.auth(bank.url, user_id="mei")) as mei,
        MCPServer("bank", url=bank.url, auth=app.auth(bank.url, user_id="lin")) as lin,
    ):
        await sign_in("mei", mei)
        await sign_in("lin", lin)
        assert (await pay("mei", mei)).output == "person 1 paid"
        assert (await pay("lin", lin)).output == "person 2 paid"
        bank.set("revoke")
        for _ in range(2):  # refused by the server, and then by the client before it is sent
            refused = await pay("mei", mei)
            assert refused.status == "error" and "did not run" in refused.output
    assert bank.noted("pay") == ["pay"] * 2


async def test_a_call_that_is_lost_after_a_refresh_may_have_run():
    with Bank() as bank:
        async with agent_with(server := bank.toolset()) as agent:
            await server.tools()
            bank.set("expire", "crash")
            assert (await use(agent, "bank__pay")).status == "unknown"
        assert bank.noted("") == ["sign-in", "refresh", "pay"]

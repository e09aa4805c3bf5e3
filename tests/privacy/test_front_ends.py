"""Privacy on the command line and over HTTP."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from tests.kit import S, agent_of, texts
from tests.privacy.database import NEW, OLD
from tests.server.live import agui_input, served
from tests.server.test_scopes import by_tenant
from turnlog import InvalidInput, Message, UnknownSession
from turnlog.cli import main
from turnlog.server import Retention, create_app
from turnlog.testing import call


def test_the_commands_work_on_an_encrypted_store(file, shop):
    def turnlog(*args, keys=(NEW,), code=0):
        env = {"TURNLOG_STORE": file.url, "TURNLOG_KEYS": ",".join(k.hex() for k in keys) or None}
        result = CliRunner().invoke(main, args, env=env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    agent = agent_of(call("refund", cents=5), then="OK", store=file.url, tools=shop.tools).sync
    agent.run("Refund", session="waits")
    agent.run(Message.user("SECRET_card_", id="m"), "SECRET_more_", user="ada", **S)
    agent.aclose()
    assert "no keys" in turnlog("rotate-keys", keys=(), code=1)
    turnlog("rotate-keys", keys=[OLD])
    assert "encrypted with the key" in turnlog("sessions", code=1)
    assert "Give its keys in TURNLOG_KEYS" in turnlog("sessions", keys=(), code=1)
    turnlog("rotate-keys", keys=[NEW, OLD])
    assert file.secrets() == set()

    assert "SECRET_card_" in turnlog("sessions")
    turnlog("redact", "s", "m", "--user", "ada")
    for output in turnlog("show", "s", "--user", "ada"), turnlog("export-user", "ada"):
        assert ("SECRET_card_" in output, "SECRET_more_" in output) == (False, True)
    assert "Deleted 1 session," in turnlog("erase-user", "ada")
    assert "Deleted 0" in turnlog("prune", "--older-than", "0s")
    assert "Deleted 1" in turnlog("prune", "--older-than", "0s", "--waiting", "--notes")
    assert "need --retain" in turnlog("serve", "--prune-notes", code=2)
    turnlog("purge")


@pytest.fixture
async def site():
    agent = agent_of(then="Hello")
    async with served(create_app(agent, authenticate=by_tenant)) as client:
        await client.of("mei@acme").call("POST", "/api/sessions/s/messages", json=_said("Card"))
        await client.of("mei@globex").call("POST", "/api/sessions/g/messages", json=_said("Other"))
        yield agent, client


def _said(text):
    return {"text": text, "wait": True}


async def test_only_operators_export_erase_and_redact_and_only_in_their_scope(site):
    agent, client = site
    mei, boss = client.of("mei@acme"), client.of("boss@acme")
    body = {"message_id": (await agent.history("s", user="mei"))[0].id}
    await mei.get("/api/user/export?user=mei", 403)
    await mei.call("DELETE", "/api/user?user=mei", 403)
    await mei.post("/api/sessions/s/redactions", body, 403)
    await boss.call("DELETE", "/api/user", 400)

    export = json.dumps(await boss.get("/api/user/export?user=mei"))
    assert ("Card" in export, "Other" in export) == (True, False)
    async with mei.follow("/api/sessions/s/stream") as frames:
        await frames.until("session.status_idle")
        await boss.post("/api/sessions/s/redactions?user=mei", body, 204)
        assert (await frames.until("session.redacted"))[-1]["message_id"] == body["message_id"]
    assert "Card" not in json.dumps(await mei.get("/api/sessions/s/events"))
    assert await boss.call("DELETE", "/api/user?user=mei") == {"sessions": 1}
    assert [info.session for info in await agent.sessions()] == ["g"]


async def test_an_operator_with_no_scope_can_name_one_and_no_filter_is_passed_over(site):
    agent, _ = site
    async with served(create_app(agent)) as root:
        for wrong in "label=tenant:acme", "tenant=acme", "scope=":
            await root.get(f"/api/user/export?user=mei&{wrong}", 400)
            await root.call("DELETE", f"/api/user?user=mei&{wrong}", 400)
        query = "?user=mei&scope=tenant:acme"
        export = json.dumps(await root.get(f"/api/user/export{query}"))
        assert ("Card" in export, "Other" in export) == (True, False)
        assert await root.call("DELETE", f"/api/user{query}&scope=plan:gold") == {"sessions": 0}
        assert await root.call("DELETE", f"/api/user{query}") == {"sessions": 1}
        assert [info.session for info in await agent.sessions()] == ["g"]


async def test_an_operator_cannot_leave_their_scope_by_naming_another(site):
    agent, client = site
    boss, query = client.of("boss@acme"), "?user=mei&scope=tenant:globex"
    await boss.get(f"/api/user/export{query}", 400)
    await boss.call("DELETE", f"/api/user{query}", 400)
    assert len(await agent.sessions()) == 2


@pytest.mark.parametrize("command", [("erase-user", "mei"), ("prune", "--older-than", "0s")])
def test_the_commands_keep_to_a_scope(file, command):
    def in_acme(*args):
        args = (*args, "--scope", "tenant:acme", "--store", file.url)
        return CliRunner().invoke(main, args, catch_exceptions=False).output

    agent = agent_of(then="OK", store=file.url)
    for tenant in "acme", "globex":
        agent.scoped({"tenant": tenant}).run_sync(f"SECRET_{tenant}_", user="mei")
    agent.sync.aclose()
    export = in_acme("export-user", "mei")
    assert ("SECRET_acme_" in export, "SECRET_globex_" in export) == (True, False)
    assert "Deleted 1 session" in in_acme(*command)
    assert [info.labels for info in agent.sync.sessions()] == [{"tenant": "globex"}]
    agent.sync.aclose()


async def test_a_client_that_still_has_a_redacted_message_does_not_put_it_back():
    agent = agent_of(then="Hello")
    async with served(create_app(agent)) as client:

        async def send():
            async with client.request("POST", "/agui", json=agui_input("SECRET_card_")) as response:
                assert "RUN_FINISHED" in await response.text()

        await send()
        await agent.redact("s", "m")
        await send()
        assert await texts(agent) == ["[redacted]", "Hello"]


async def test_the_server_applies_its_retention_period(shop):
    agent = agent_of(call("refund", cents=5), tools=shop.tools)
    await agent.run("Refund", **S)
    following = agent.follow("s", after=await agent.head("s"))
    async with served(create_app(agent, retention=Retention(0.05, waiting=True, every=0.02))):
        with pytest.raises(UnknownSession):
            await asyncio.wait_for(anext(following), 60)


@pytest.mark.parametrize("seconds", [0, -1, "30d", float("nan"), True])
def test_a_period_that_would_delete_everything_is_refused(seconds):
    with pytest.raises(InvalidInput, match="above 0"):
        Retention(seconds)

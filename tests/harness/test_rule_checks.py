"""Rules are checked against the real tools and their types, before anything is stored."""

from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from pydantic import HttpUrl

from tests.kit import agent_of, statuses
from tests.server.live import served
from turnlog import InvalidSetup, Middleware, Tool, Toolset, tool
from turnlog.harness import Permissions, Rule
from turnlog.server import Caller, Policy, create_app
from turnlog.testing import call


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


def read_file(path: Path) -> str:
    return "ran"


def pay(
    amount: Decimal,
    count: Annotated[int, "How many."] = 1,
    speed: Speed = Speed.SLOW,
    unit: Literal["usd", "eur"] = "usd",
    day: date | None = None,
    hook: HttpUrl | None = None,
    tags: tuple[str, ...] = (),
    extra: Any = None,
) -> str:
    return "ran"


SCHEMA = {
    "type": "object",
    "properties": {
        "size": {"type": ["integer", "null"]},
        "mode": {"$ref": "#/$defs/mode"},
        "names": {"anyOf": [{"type": "array", "items": {"type": "string"}}]},
    },
    "$defs": {"mode": {"enum": ["r", "w"]}},
}
TOOLS = [read_file, pay, Tool.from_schema(SCHEMA, name="open")]


class Server(Toolset):
    prefixes = ()

    def __init__(self, *tools, prefixes=()):
        self.offered, self.prefixes = [tool(each) for each in tools], prefixes

    async def tools(self, ctx):
        if not self.offered:
            raise ConnectionError("It is down.")
        return self.offered


@pytest.mark.parametrize("kind", ["deny", "ask"])
@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("reed_file", "'reed_file'.*no tool has such a name"),
        ("Read_File", "no tool has such a name"),
        (Rule("*_file", paht="SECRET"), "no argument 'paht'"),
        (Rule("*", path="SECRET", amount=5), "no argument"),
        (Rule("read_file", path=5), "never equals"),
        (Rule("read_file", path=[]), "is empty"),
        (Rule("pay", amount="500"), "'amount' of pay never equals"),
        (Rule("pay", amount=0.1), "never equals"),
        (Rule("pay", count=[1, "SECRET"]), "never equals"),
        (Rule("pay", speed="SECRET"), "never equals"),
        (Rule("pay", unit="gbp"), "never equals"),
        (Rule("pay", day="2027-01-02"), "never equals"),
        (Rule("pay", day=datetime(2027, 1, 2)), "never equals"),
        (Rule("open", size="5"), "never equals"),
        (Rule("open", mode="x"), "never equals"),
        (Rule("open", names=5), "never equals"),
    ],
)
async def test_a_rule_that_can_match_nothing_is_refused_and_keeps_its_values(kind, rule, cause):
    agent = agent_of("Hi.", tools=TOOLS, middleware=[Permissions(**{kind: [rule]})])
    for _ in range(2):
        with pytest.raises(InvalidSetup, match=cause) as raised:
            await agent.run("Go.", session="s")
    assert "SECRET" not in str(raised.value)
    assert (await agent.sessions(), agent.model.requests) == ([], [])


async def test_rules_that_can_match_pass_in_silence(caplog):
    rules = [
        Rule("*", path=".env"),
        Rule("pay", amount=[500, 0.5, Decimal("0.1")], count=lambda n: n > 1, speed=Speed.FAST),
        Rule("pay", speed="f*", unit="eur", day=[date(2027, 1, 2), None], hook="http:*"),
        Rule("pay", tags="x*", extra=b"any"),
        Rule("open", size=5, mode="w", names="*.key"),
    ]
    agent = agent_of(
        call("pay", amount="500.00", count=2, speed="fast"),
        "Done.",
        tools=TOOLS,
        middleware=[Permissions(deny=rules)],
    )
    await agent.run("Go.", session="s")
    assert (await statuses(agent), caplog.text) == ([("pay", "denied")], "")


@pytest.mark.parametrize("place", ["run", "toolset", "child", "grandchild", "child's toolset"])
async def test_a_rule_may_be_for_any_tool_that_the_run_can_reach(place):
    def child(*tools, name="child"):
        return agent_of(name=name, tools=tools)

    tools = {
        "run": [],
        "toolset": [Server(pay)],
        "child": [child(pay)],
        "grandchild": [child(child(pay, name="inner"))],
        "child's toolset": [child(Server(pay))],
    }[place]

    async def run(rule):
        agent = agent_of("Hi.", tools=tools, middleware=[Permissions(deny=[rule])])
        return await agent.run("Go.", tools=[] if tools else [pay])

    assert (await run(Rule("pay", amount=5))).text == "Hi."
    with pytest.raises(InvalidSetup, match="never equals"):
        await run(Rule("pay", amount="5"))


async def test_a_subagent_may_share_its_parents_rules():
    rules = Permissions(deny=["pay"])
    child = agent_of("Done.", name="child", middleware=[rules])
    agent = agent_of(call("child", task="Go."), "Done.", tools=[pay, child], middleware=[rules])
    await agent.run("Go.", session="s")
    assert await statuses(agent) == [("child", "ok")]


async def test_an_allow_rule_and_a_missing_tool_under_a_prefix_only_warn_once(caplog):
    rules = Permissions(allow=["reed_file"], deny=["bank__wire"])
    agent = agent_of(then="Hi.", tools=[Server(pay, prefixes=["bank__"])], middleware=[rules])
    await agent.run("Go.")
    await agent.run("Go.", tools=[read_file])
    assert caplog.text.count("reed_file") == caplog.text.count("bank__wire") == 1


async def test_a_subagents_server_that_comes_up_late_is_checked_at_the_call():
    server, rules = Server(prefixes=["p"]), Permissions(deny=[Rule("pay", amount="5")])
    child = agent_of(call("pay", amount=5), "Done.", name="child", tools=[server])
    agent = agent_of("Hi.", call("child", task="Go."), "Done.", tools=[child], middleware=[rules])
    assert (await agent.run("Hi.", session="s")).text == "Hi."
    server.offered = [tool(pay)]
    await agent.run("Go.", session="s")
    [handed_over] = (await agent.history("s"))[-2].results
    assert await statuses(agent, child=handed_over.id) == [("pay", "error")]


async def test_tools_are_checked_again_only_when_they_change():
    class Counting(Middleware):
        def check_tools(self, tools, prefixes):
            seen.append([each.name for each in tools])

    seen, server = [], Server(pay)
    agent = agent_of(then="Hi.", tools=[server], middleware=[Counting()])
    for offered in server.offered, server.offered, [tool(read_file)]:
        server.offered = offered
        await agent.run("Go.")
    assert seen == [["pay"], ["read_file"]]


@pytest.mark.parametrize(
    ("rules", "status"),
    [
        ({"ask": [Rule("read_file", path=["a", "SECRET*"])]}, 202),
        ({"deny": [Rule("read_file", path=["a", "SECRET*"])]}, 202),
        ({"allow": [Rule("read_file", path="SECRET*")]}, 202),
        ({"deny": [Rule("read_file", path=lambda path: {}["SECRET"])]}, 202),
        ({"deny": ["SECRET_*"]}, 500),
    ],
)
async def test_an_end_user_is_never_shown_a_rule(rules, status):
    script = call("read_file", path="a"), "Done."
    agent = agent_of(*script, tools=TOOLS, middleware=[Permissions(**rules)])
    policy = Policy(arguments=["read_file"], results=["read_file"])
    app = create_app(agent, authenticate=lambda request: Caller("ann"), policy=policy)
    async with served(app) as client:
        body = {"text": "Go.", "wait": True}
        async with client.request("POST", "/api/sessions/s/messages", json=body) as response:
            seen = await response.text()
        assert response.status == status
        if status == 202:
            seen += repr(await client.get("/api/sessions/s/events"))
            assert "read_file" in seen
    assert "SECRET" not in seen

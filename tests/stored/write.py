"""Writes the store of the current format, once for each format: `python -m tests.stored.write`."""

import asyncio
from contextlib import suppress
from pathlib import Path

from tests.kit import Gate, Process, Shop, on_entry, until
from turnlog import (
    Agent,
    Approve,
    Context,
    Deny,
    Media,
    Message,
    Middleware,
    ModelError,
    Provide,
    Resolve,
    Sessions,
    StoreError,
    Thinking,
    tool,
)
from turnlog.session.entries import FORMAT
from turnlog.session.messages import Opaque
from turnlog.testing import ScriptedModel, call

HERE = Path(__file__).parent
WHO = {"session": "订单/1", "user": "mei"}


class Housekeeping(Middleware):
    async def on_reasoning(self, ctx, request, next):
        text = request.messages[-1].text
        if text == "Summarise":
            ctx.compact("Mei asked for a refund.", len(request.messages) - 1)
            ctx.state["tier"] = ctx.state.pop("old")
        if text == "Stop":
            return ctx.stop("asked to")
        return await next(request.replace(messages=ctx.messages))


def shop_agent(shop, store, *script, clerk=()):
    child = Agent(ScriptedModel(*clerk), name="clerk", tools=shop.tools, store="memory://")
    tools = [*shop.tools, child]
    return Agent(
        ScriptedModel(*script),
        tools=tools,
        middleware=[Housekeeping()],
        store=store,
        require_terminal=True,
    )


def lasting_agent(store, *script, billing=()):
    """Its session has been handed off, and has a question, a timer and an unknown call open."""

    @tool(resumable=True, background=True)
    async def change(ctx: Context):
        fee = await ctx.step("quote", lambda: 50)
        await ctx.unschedule("old quote")
        return [fee, await ctx.input("Pay it?", bool, remind_after=0)]

    @tool(background=True)
    async def charge(cents: int):
        await asyncio.Event().wait()

    receiver = Agent(ScriptedModel(*billing, then="Noted"), name="billing", tools=[change, charge])
    return Agent(ScriptedModel(*script), name="desk", handoffs=[receiver], store=store)


async def write_lasting(store):
    where, gate = {"session": "lasting"}, Gate()
    calls = [call("change"), call("charge", cents=5), call("charge", cents=6)]
    agent = lasting_agent(store, call("transfer_to_billing"), billing=[calls, gate.line("Begun")])
    await agent.start("Change my flight", **where)
    await gate.reached.wait()
    queued = await agent.start("Please", if_running="queue", **where)
    gate.opened.set()
    await queued.result()
    await until(agent, "background_wait", "lasting")
    await agent.aclose(timeout=0)
    await agent.schedule("Say hello", after=0, **where)
    await agent.recover(**where)
    first, _ = await agent.unresolved(**where)
    await agent.run(Resolve(first.id, "ch_1"), **where)
    await agent.schedule("Ask how it went", after=0, key="follow-up", **where)
    await Sessions(store).notify("The gate has changed", **where)
    await agent.fork("lasting", to="forked")


async def write(url):
    shop, done, refusal = Shop(), call("respond", content="好的"), ModelError("no", "filtered")
    thought = [Thinking("Hm.", {"signature": "c2ln"}), Opaque({"type": "redacted"})]
    waits = [*thought, *[call("refund", cents=500)] * 2, call("pick_date"), call("boom")]
    script = [
        waits,
        "Plain text",
        done,
        refusal,
        refusal,
        done,
        done,
        done,
        call("clerk", task="Refund"),
    ]
    async with shop_agent(shop, url, *script, clerk=[call("refund", cents=7)]) as agent:
        photo = Message.user("It came broken \0😀", Media("image/png", b"\x89PNG"))
        a, b, c = (await agent.run(photo, key="first", **WHO)).pending
        answers = Approve(a.id, {"cents": 400}), Deny(b.id, "twice"), Provide(c.id, {"day": 3})
        await agent.run(*answers, by="ana", **WHO)
        with suppress(ModelError):
            await agent.run("Refused", **WHO)
        await agent.run("Accepted", labels={"tenant": "acme"}, **WHO)
        await agent.append("An operator here.", state={"old": "gold"}, by="ana", **WHO)
        await agent.takeover(by="ana", **WHO)
        await agent.handback(**WHO)
        await agent.rate(rating="down", comment="太慢了", **WHO)
        await agent.steer("Be brief", **WHO)
        await agent.run(Message.user("A mistake", id="mistake"), **WHO)
        await agent.rewind(turn=4, **WHO)
        await agent.redact(message_id="mistake", **WHO)
        await agent.run("Stop", **WHO)
        await agent.run("Summarise", **WHO)
        await agent.run("One more refund", **WHO)
        (HERE / f"format-{FORMAT}.jsonl").write_bytes(await agent.export(**WHO))
        await write_lasting(agent.store)
        dying = Process(agent.store, on_entry("started", "die_after"))
        with suppress(StoreError):
            await shop_agent(shop, dying, call("lookup")).run("Where is it?", session="crashed")


if __name__ == "__main__":
    path = HERE / f"format-{FORMAT}.db"
    if path.exists():
        raise SystemExit(f"{path.name} exists, and must never change.")
    asyncio.run(write(f"sqlite:///{path}"))
    for spare in HERE.glob("*.headroom"):  # room for a full disk, which holds no data
        spare.unlink()

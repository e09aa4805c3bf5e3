"""A session, however its turns ended, moves between any two protocols without a refusal."""

import asyncio
import random
from itertools import product

import pytest

from tests.models.mock import PROTOCOLS, Call, Fail, Raw, Say, Think
from tests.models.vendor_types import validate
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
    tool,
)

SESSIONS, TURNS = 16, 5
ENDINGS = {
    "completed",
    "terminal_tool",
    "suspended",
    "stopped",
    "cancelled",
    "max_steps",
    "limit",
    "failed",
}

TEXTS = ["Hello.", "你好 😀", "", " \n", "\ud83d\0"]
NAMES = ["look", "picture", "fail", "refund", "pick", "halt", "hang", "no such", *["respond"] * 2]
ARGUMENTS = [*[{}] * 7, "", '{"a": "cut', {"unknown": 1}]
INPUTS = [
    *[["Hello."]] * 3,
    [Message.user(Media("image/png", b"png"))],
    [Message.assistant("An operator here."), "Hello."],
    [Message.user("Mind this.").replace(role="system"), "Hello."],
]


class Changes(Middleware):
    """Now and then, compacts the session or changes its instructions."""

    def __init__(self, chance):
        self.chance = chance

    def on_system_prompt(self, ctx, prompt):
        return "Be terse." if self.chance.random() < 0.1 else prompt

    async def on_reasoning(self, ctx, request, next):
        cuts = [at for at, message in enumerate(request.messages) if at and message.role != "tool"]
        if cuts and self.chance.random() < 0.1:
            ctx.compact("A summary.", self.chance.choice(cuts))
            request = request.replace(messages=ctx.messages)
        return await next(request)


def tools(cancel):
    async def look() -> dict:
        return {"found": "\ud83d"}

    async def picture() -> list:
        return [Media("image/png", b"png"), Media("audio/wav", b"wav")]

    async def fail() -> str:
        raise RuntimeError

    async def halt(ctx: Context) -> str:
        ctx.stop("enough")
        return ""

    async def hang(ctx: Context) -> str:
        cancel(ctx.session)
        await asyncio.Event().wait()

    async def done() -> str:
        return "Done."

    special = {"refund": "approval", "pick": "external", "respond": "terminal"}
    flagged = [tool(name=name, **{flag: True})(done) for name, flag in special.items()]
    return [look, picture, fail, halt, hang, *flagged]


def random_reply(chance):
    if chance.random() < 0.14:
        return chance.choice([Fail(401), Raw([], "drop")])
    parts = chance.choices(TEXTS, k=chance.randrange(3))
    for name in chance.choices(NAMES, k=chance.choice([0, 0, 1, 1, 2, 3])):
        parts.append(Call(name, chance.choice(ARGUMENTS), chance.choice([None, "same"])))
    chance.shuffle(parts)
    thoughts = map(Think, chance.choices(TEXTS, k=chance.randrange(2)))
    return Say(*thoughts, *parts, finish=chance.choice([*["stop"] * 7, "length", "length"]))


def random_answer(chance, call):
    if chance.random() < 0.4:
        return Deny(call.id)
    return Approve(call.id) if call.kind == "approval" else Provide(call.id, "Monday")


async def play_turn(agent, chance, session, models):
    """Returns how the turn ended. A waiting call is answered through either model, or left."""
    try:
        inputs, model = chance.choice(INPUTS), chance.choice(models)
        result = await agent.run(*inputs, session=session, model=model, if_pending="cancel")
        if result.pending and chance.random() < 0.6:
            answers = [random_answer(chance, call) for call in result.pending]
            result = await agent.run(*answers, session=session, model=chance.choice(models))
    except ModelError:
        return "failed"
    return result.reason


@pytest.mark.parametrize(("first", "second"), list(product(PROTOCOLS, repeat=2)))
async def test_no_request_is_refused(provider, first, second):
    chance, endings = random.Random(f"{first} {second}"), set()
    models = [provider.model(first), provider.model(second, "another")]
    provider.default = lambda request: random_reply(chance)

    async with asyncio.TaskGroup() as cancels:
        agent = Agent(
            models[0],
            instructions="Be kind.",
            tools=tools(lambda session: cancels.create_task(agent.cancel(session))),
            middleware=[Changes(chance)],
            store="memory://",
            max_steps=2,
        )
        for session, _ in product(range(SESSIONS), range(TURNS)):
            endings.add(await play_turn(agent, chance, str(session), models))
    await agent.aclose()

    assert provider.refusals == []
    for request in provider.requests:
        validate(request)
    assert endings == ENDINGS
    assert any(b"A summary." in request.raw for request in provider.requests)

"""Two weeks of made-up conversations, so that every screen of the console has something to show.

They are real turns of the demo's tools under a script, and are then dated back.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from turnlog import Agent, Approve, Key, Message, ModelError, OutcomeUnknown, Price, Source, tool
from turnlog.demo import INSTRUCTIONS, look_up_order, pick_date, refund, respond
from turnlog.demo.backdating import copy_backdated
from turnlog.models import Deltas, Reply, Request, Retry
from turnlog.stores import MemoryStore, Store
from turnlog.testing import ScriptedModel, call
from turnlog.testing.scripted import Line

MINUTE, HOUR, DAY = 60, 3600, 86_400
LABELS = {"sample": "yes"}
CUSTOMERS = ("lena", "omar", "priya", "jonas", "sofia", "kofi")

TABLE = """\
One has arrived, and one is on its way:

| Order | Item | Status | Price |
|---|---|---|--:|
| `A1001` | Teapot | Delivered | $34.00 |
| `A1002` | Desk lamp | Due **Tuesday** | $59.00 |"""


class SampleModel(ScriptedModel):
    """A script with a model's pace, and a made-up price."""

    id = "scripted:sample"
    price = Price(input=3, output=15)
    retry = Retry(delay=0.4)

    def __init__(self, chance: random.Random, *script: Line) -> None:
        super().__init__(*script)
        self._chance = chance

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        await asyncio.sleep(self._chance.uniform(0.15, 0.5))
        return await super().generate(request, deltas)


@tool(idempotent=True)
async def track(order: str) -> str:
    """Ask the courier where a parcel is."""
    await asyncio.sleep(0.3)
    return f"{order} left the Leipzig hub at 06:10."


@tool(idempotent=True)
def search_help(query: str) -> list[Source]:
    """Search the shop's help pages."""
    return [Source("Items can be returned within 30 days.", "Returns and refunds", id="returns")]


def send_voucher(cents: int) -> str:
    """Mail the customer a voucher."""
    raise OutcomeUnknown("The mail service hung up.")


class Sample:
    """One conversation, as it is being made up."""

    def __init__(self, store: Store, session: str, user: str) -> None:
        self.where: dict[str, Any] = {"session": session, "user": user}
        self.chance = chance = random.Random(session)
        self._model = SampleModel(chance)
        tracking = call("track", order="A1002"), "It left Leipzig today, and is due on **Tuesday**."
        courier: Agent[None, Any] = Agent(
            SampleModel(chance, *tracking), name="courier", tools=[track], store=store
        )
        tools: list[Any] = [
            look_up_order,
            refund,
            pick_date,
            respond,
            search_help,
            send_voucher,
            courier,
        ]
        self.agent: Agent[None, Any] = Agent(
            self._model, name="support", instructions=INSTRUCTIONS, tools=tools, store=store
        )

    async def turn(self, given: str | Approve, *script: Line) -> str:
        """Run a turn under this script. Gives the id of its wait, if it has one."""
        self._model.script.extend(script)
        labels = LABELS | {"channel": "app" if len(self.where["user"]) % 2 else "web"}
        result = await self.agent.run(given, labels=labels, **self.where)
        return result.pending[0].id if result.pending else ""


def _say(text: str) -> Line:
    return call("respond", content=text)


async def _two_orders(chat: Sample) -> None:
    looks = [call("look_up_order", order="A1001"), call("courier", task="Where is order A1002?")]
    busy = ModelError("Too many requests.", "rate", status=429)
    await chat.turn("Where are my two orders?", busy, looks, _say(TABLE))
    await chat.agent.rate(rating="up", **chat.where)
    paying: Line = [
        "I am sorry. I will ask for a full refund.",
        call("refund", order="A1001", cents=3400),
    ]
    await chat.turn("The teapot came cracked. Can I have my money back?", paying)


async def _chinese_refund(chat: Sample) -> None:
    await chat.turn("台灯坏了，请给订单 A1002 退款。", call("refund", order="A1002", cents=5900))


async def _pickup(chat: Sample) -> None:
    asking = call("pick_date", question="On which day should the courier come?")
    await chat.turn("Book a pickup for my return", asking)


async def _taken_over(chat: Sample) -> None:
    await chat.turn("I want to talk to a person.", _say("Of course. Someone will join us."))
    await chat.agent.takeover(by="default", **chat.where)
    await chat.agent.append("Hello! How can I help?", by="default", **chat.where)
    await chat.agent.append(Message.user("I was charged twice for the lamp."), **chat.where)


async def _cut_off(chat: Sample) -> None:
    unsure = _say("I cannot tell whether it was sent. A colleague will check.")
    await chat.turn("Could I have a voucher instead?", call("send_voucher", cents=500), unsure)
    await chat.agent.schedule(
        "Ask whether the voucher came.", after=7 * DAY, key="check", **chat.where
    )


async def _status(chat: Sample) -> None:
    looking = call("look_up_order", order="A1002")
    asks = (
        "Where is order A1002?",
        "Has my lamp shipped?",
        "Any news of A1002?",
        "My parcel is late",
    )
    await chat.turn(chat.chance.choice(asks), looking, _say("Order A1002 is on its way."))
    await chat.turn("Thanks!", _say("You are welcome!"))


async def _policy(chat: Sample) -> None:
    searching = call("search_help", query="returns")
    asks = "Can I return a gift?", "Do you take returns?", "Can I send the lamp back?"
    await chat.turn(chat.chance.choice(asks), searching, _say("Yes, within 30 days [^returns]."))
    await chat.agent.rate(rating="up", **chat.where)


async def _edited_refund(chat: Sample) -> None:
    wait = await chat.turn("The lid is chipped.", call("refund", order="A1001", cents=3400))
    approval = Approve(wait, {"order": "A1001", "cents": 1000}, by="ann")
    await chat.turn(approval, _say("I have refunded $10.00 for the lid."))


async def _wrong_number(chat: Sample) -> None:
    looking = call("look_up_order", order=(order := f"B{chat.chance.randrange(100, 999)}"))
    await chat.turn(
        f"I need the receipt for {order}", looking, _say("I could not find that order.")
    )
    await chat.agent.rate(rating="down", comment="It is in your mail.", **chat.where)


async def _outage(chat: Sample) -> None:
    with suppress(ModelError):
        await chat.turn("Do you ship to Norway?", ModelError("The quota is used up.", "quota"))


Story = Callable[[Sample], Awaitable[None]]

_OPEN: list[tuple[Story, str, float]] = [
    (_two_orders, "default", 3 * MINUTE),
    (_taken_over, "omar", 12 * MINUTE),
    (_chinese_refund, "mei", 2 * HOUR),
    (_cut_off, "priya", 5 * HOUR),
    (_pickup, "lena", 27 * HOUR),
]
_PAST: dict[Story, int] = {_status: 8, _policy: 5, _edited_refund: 3, _wrong_number: 3, _outage: 1}


async def add_samples(store: Store) -> None:
    """Add the sample conversations that the store does not have."""
    chance = random.Random(1)
    past = chance.choices(list(_PAST), list(_PAST.values()), k=60)
    plan = _OPEN + [
        (story, chance.choice(CUSTOMERS), chance.triangular(HOUR, 13 * DAY, DAY)) for story in past
    ]
    scratch = MemoryStore()

    async def add(session: str, story: Story, user: str, age: float) -> None:
        if not (await store.read(key := Key(user, session), 0, 0)).version:
            await story(Sample(scratch, session, user))
            await copy_backdated(scratch, store, key, age)

    await asyncio.gather(*(add(f"sample-{n}", *each) for n, each in enumerate(plan, 1)))

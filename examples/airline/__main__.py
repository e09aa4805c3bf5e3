"""One customer's conversation, in which this program also plays the supervisor and the clock."""

import asyncio
import os

from turnlog import Agent, Approve, Provide

from . import Airline, Script, service_desk

WHERE = {"session": "trip", "user": "mei"}


async def say(desk: Agent, text: str) -> None:
    """Send a message, and say yes to whatever its turn waits for."""
    result = await desk.run(text, **WHERE)
    while result.pending:
        wait = result.pending[0]
        answer = Provide(wait.id, True) if wait.kind == "input" else Approve(wait.id)
        result = await desk.run(answer, by=wait.role, **WHERE)


async def approve_as(desk: Agent, role: str) -> None:
    for wait in await desk.pending(**WHERE):
        if wait.role == role:
            await desk.run(Approve(wait.id), by=role, **WHERE)


async def converse(desk: Agent) -> None:
    await say(desk, "Please change TL100 to three weeks from today.")
    await say(desk, "Add a bag to TL100.")
    await say(desk, "And refund TL200.")
    await approve_as(desk, "user")
    await say(desk, "While we wait: which bookings do I have?")
    await approve_as(desk, "supervisor")
    await desk.aclose()  # which waits for the refund, and for the turn that it wakes
    for timer in await desk.timers(**WHERE):  # as if three days had passed
        await desk.schedule(timer.text, after=0, key=timer.key, **WHERE)
    await desk.recover()


async def show(desk: Agent) -> None:
    speaker = desk.name
    for event in await desk.events(**WHERE):
        if event.type == "message" and event.text:
            print(f"{speaker if event.role == 'assistant' else event.role}: {event.text}")
        elif event.type == "handed_off":
            speaker = event.agent
        elif event.type == "answered":
            print(f"  ({event.answer.by} says yes)")
        elif event.type in ("turn_finished", "background_wait"):
            for wait in getattr(event, "result", event).pending:
                print(f"  ({wait.role} is asked: {wait.reason})")


async def main() -> None:
    model = os.environ.get("TURNLOG_MODEL") or Script()
    async with service_desk(model, Airline(), store="memory://") as desk:
        await converse(desk)
        await show(desk)


if __name__ == "__main__":
    asyncio.run(main())

"""Things that are done to one session again and again, with a model that takes no time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple

from click.testing import CliRunner

from benchmarks.script import lookup
from benchmarks.serving import Service, serve
from benchmarks.wide import interfaces
from benchmarks.workloads import end_set_up
from turnlog import Agent, Approve, Reply, Request, Sessions, ToolCall, tool
from turnlog.cli.resuming import approve
from turnlog.models import Deltas, Model
from turnlog.server import create_app

SESSION = "long"
DAY = 86_400

Once = Callable[[int], Awaitable[object]]  # it is told how often it has been done


class Repeat(NamedTuple):
    """`prepare` takes the agent and the number of times, and gives what is done each time.

    `count` is the smaller of the two numbers that are timed.
    """

    title: str
    prepare: Callable[[Agent, int, AsyncExitStack], Awaitable[Once]]
    count: int = 100


class Obedient(Model):
    """Told `refund 3`, it calls that tool three times. To anything else it says `Done.`"""

    id = "obedient"

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        name, _, count = request.messages[-1].text.partition(" ")
        if not count.isdecimal():
            return Reply.of("Done.")
        arguments = (f'{{"order":"A-{number}"}}' for number in range(int(count)))
        return Reply(tuple(ToolCall(deltas.call(name), name, each) for each in arguments))


async def _say(agent: Agent, text: str = "Hello", **options: Any) -> Any:
    return await agent.run(text, session=SESSION, **options)


async def _turns(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    return lambda _: _say(agent)


async def _answers(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    waits = (await _say(agent, f"refund {count}")).pending
    return lambda n: agent.run(Approve(waits[n].id), session=SESSION)


async def _regenerations(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    await _say(agent)
    await _say(agent)
    return lambda n: _say(agent, rewind=n + 2)


async def _regenerations_with_calls(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    await _say(agent)
    await _say(agent, "lookup 1")
    return lambda n: _say(agent, "lookup 1", rewind=n + 2)


async def _timers(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    await _say(agent)
    return lambda n: agent.schedule("Ask again.", after=DAY + n, session=SESSION)


async def _forks(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    await _say(agent)
    return lambda n: agent.fork(f"copy-{n - 1}" if n else SESSION, to=f"copy-{n}")


async def _labels(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    await _say(agent)
    return lambda n: agent.label({f"label-{n % 20}": n}, session=SESSION)


async def _held(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    await _say(agent, "refund 1")
    return lambda n: _say(agent, if_pending="queue", key=f"key-{n}")


async def _handoffs(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    return lambda n: _say(agent, "transfer_to_desk 1")


async def _ratings(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    async def once(number: int) -> None:
        await _say(agent)
        await agent.rate(SESSION, "up")

    return once


async def _redactions(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    for _ in range(count):
        await _say(agent)
    said = [message for message in await agent.history(SESSION) if message.role == "user"]
    return lambda n: agent.redact(SESSION, said[n].id)


async def _rewinds_backwards(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    for _ in range(count):
        await _say(agent)
    return lambda n: agent.rewind(SESSION, turn=count - n)


async def _queued(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    stream = await stack.enter_async_context(agent.stream("pause 1", session=SESSION))
    async for event in stream:
        if event.type == "tool_call":
            break
    return lambda n: Sessions.notify(agent, "News.", session=SESSION, key=f"key-{n}")


async def _cli_answers(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    waits = (await _say(agent, f"refund {count}")).pending

    async def once(number: int) -> None:
        interfaces.chatting = _agent(agent.store)  # each command begins with nothing cached
        arguments = [f"{interfaces.__name__}:chatting", SESSION, waits[number].id]
        if CliRunner().invoke(approve, arguments, catch_exceptions=False).exit_code:
            raise AssertionError("the approval was refused")

    return once


def _served(agent: Agent, stack: AsyncExitStack) -> Callable[[str, Any], Awaitable[str]]:
    app = create_app(agent, a2a=True)
    return serve(Service(app, lambda post, path, body: post(path, body)), stack).talk


def _a2a(id: str, part: object) -> tuple[str, Any]:
    said = {"messageId": id, "contextId": SESSION, "role": "ROLE_USER", "parts": [part]}
    call = {"method": "SendStreamingMessage", "params": {"message": said}}
    return "/a2a", {"jsonrpc": "2.0", "id": 1, **call}


def _agui(id: str, **fields: object) -> tuple[str, Any]:
    said = {"id": id, "role": "user", "content": "Hello"}
    return "/agui", {"threadId": SESSION, "runId": id, "messages": [said], **fields}


def _ai_sdk(id: str, role: str, part: object) -> tuple[str, Any]:
    return "/ai-sdk", {"id": SESSION, "messages": [{"id": id, "role": role, "parts": [part]}]}


def _api(path: str, **body: object) -> tuple[str, Any]:
    return f"/api/sessions/{SESSION}/{path}", {"wait": True, **body}


def _responded(id: str) -> object:
    approval = {"id": id, "approved": True}
    return {"toolCallId": id, "state": "approval-responded", "approval": approval}


# By front end, the request for a message with this id, and for an approval of this wait.
MESSAGES = {
    "AG-UI": _agui,
    "AI SDK": lambda id: _ai_sdk(id, "user", {"type": "text", "text": "Hello"}),
    "A2A": lambda id: _a2a(id, {"text": "Hello"}),
    "Session API": lambda id: _api("messages", text="Hello"),
}
APPROVALS = {  # AG-UI has all of a run's interrupts answered together
    "AI SDK": lambda id: _ai_sdk("reply", "assistant", _responded(id)),
    "A2A": lambda id: _a2a(id, {"data": {"answers": [{"type": "approve", "id": id}]}}),
    "Session API": lambda id: _api("answers", answers=[{"type": "approve", "id": id}]),
}


async def _served_turns(name: str, agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    post = _served(agent, stack)
    return lambda n: post(*MESSAGES[name](f"said-{n}"))


async def _served_answers(name: str, agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    post, waits = _served(agent, stack), (await _say(agent, f"refund {count}")).pending
    return lambda n: post(*APPROVALS[name](waits[n].id))


async def _served_edits(agent: Agent, count: int, stack: AsyncExitStack) -> Once:
    post = _served(agent, stack)
    await post(*MESSAGES["AI SDK"]("said"))

    async def once(number: int) -> None:
        path, body = _ai_sdk("said", "user", {"type": "text", "text": f"Version {number}."})
        if "Done." not in await post(path, body | {"messageId": "said"}):
            raise AssertionError("the edit had no reply")

    return once


REPEATS = {
    "turns": Repeat("A turn", _turns),
    **{f"turns {n}": Repeat(f"The same, by {n}", partial(_served_turns, n)) for n in MESSAGES},
    "answers": Repeat("An answer to one of that many waits", _answers),
    "cli-answers": Repeat("The same, by `turnlog approve`", _cli_answers, 20),
    **{
        f"answers {n}": Repeat(f"The same, by {n}", partial(_served_answers, n), 20)
        for n in APPROVALS
    },
    "rewinds": Repeat("An edit of the latest message", _regenerations),
    "rewinds-calls": Repeat("The same, where each turn has a call", _regenerations_with_calls),
    "edits AI SDK": Repeat("An edit of the same message, by AI SDK", _served_edits, 20),
    "backwards": Repeat("A rewind, each one turn further back", _rewinds_backwards, 20),
    "timers": Repeat("A timer is set", _timers),
    "forks": Repeat("A fork of the latest fork", _forks),
    "labels": Repeat("A label is changed", _labels),
    "held": Repeat("A message is queued behind a wait", _held),
    "queued": Repeat("A notice is queued behind a running turn", _queued),
    "handoffs": Repeat("A turn with a hand-off", _handoffs),
    "ratings": Repeat("A turn, and its rating", _ratings),
    "redactions": Repeat("A redaction, in a session of that many turns", _redactions, 20),
}


async def pause(order: str) -> None:
    """Never ends."""
    await asyncio.Future()


def _agent(store: Any) -> Agent:
    tools = [lookup, pause, tool(lookup, name="refund", approval=True)]
    desk = Agent(Obedient(), name="desk", store="memory://")
    return Agent(Obedient(), tools=tools, handoffs=[desk], store=store)


async def repeated(url: str, name: str, count: int) -> dict[str, float]:
    """A job: the mean CPU seconds of doing one thing `count` times, and of a cold load after it."""
    async with _agent("memory://") as agent, AsyncExitStack() as stack:
        once = await REPEATS[name].prepare(agent, count, stack)
        end_set_up()
        began = time.process_time()
        for number in range(count):
            await once(number)
        done = time.process_time()
        latest = await _agent(agent.store).latest_turn(SESSION)
        cold = time.process_time() - done
    if ("answers" in name and latest.pending) or ("turns" in name and latest.number != count):
        raise AssertionError(f"{name} did not have its effect")
    return {"each": (done - began) / count, "cold": cold}
